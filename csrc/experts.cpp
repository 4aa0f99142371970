#include "experts.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "threads.h"

namespace trunkline {
namespace {

struct Choice {
  int expert;
  float share;
  int place;  // among all choices, sorted by expert
};

void choose(const float* logits, int experts, int top_k, bool rescale, Choice* choices) {
  int* const ranked = reinterpret_cast<int*>(scratch(experts * sizeof(int)));
  std::iota(ranked, ranked + experts, 0);
  const auto rank = [=](int expert) {
    return std::pair(std::isnan(logits[expert]) ? INFINITY : -logits[expert], expert);
  };
  std::partial_sort(ranked, ranked + top_k, ranked + experts, [&](int a, int b) { return rank(a) < rank(b); });
  const auto weight = [=](int at) { return std::exp(logits[ranked[at]] - logits[ranked[0]]); };
  float total = 0;
  for (int at = 0; at < (rescale ? top_k : experts); ++at) total += weight(at);
  for (int at = 0; at < top_k; ++at) choices[at] = {ranked[at], weight(at) / total, 0};
}

}  // namespace

void Experts::mix(const Variant& variant, const float* input, const float* logits, int rows, int top_k, bool rescale,
                  float* output) const {
  const int experts = down.size(), count = rows * top_k;
  const size_t inner = down[0].inputs, width = down[0].outputs;
  std::vector<Choice> choices(count);
  parallel_for(rows,
               [&](size_t row) { choose(logits + row * experts, experts, top_k, rescale, &choices[row * top_k]); });

  std::vector<RowGroup> groups(experts);
  for (Choice& choice : choices) choice.place = groups[choice.expert].rows++;
  std::vector<int32_t> starts(experts), sources(count);
  for (int expert = 1; expert < experts; ++expert) starts[expert] = starts[expert - 1] + groups[expert - 1].rows;
  for (int at = 0; at < count; ++at) sources[choices[at].place += starts[choices[at].expert]] = at / top_k;

  thread_local std::vector<float> memory;  // kept, since fresh pages would cost more than the sums below
  memory.resize(std::max(memory.size(), count * (inner + std::max(inner, width))));
  float *const hidden = memory.data(), *const results = hidden + count * inner;
  const auto multiply = [&](const Matrices& matrices, const float* from, const int32_t* order, float* to) {
    for (int expert = 0; expert < experts; ++expert) groups[expert].matrix = &matrices[expert];
    matrices[0].format->multiply({groups.data(), experts, from, order, to, false});
  };
  if (up.empty()) {
    multiply(gate, input, sources.data(), hidden);
  } else {
    float* const gates = results;
    multiply(gate, input, sources.data(), gates);
    multiply(up, input, sources.data(), hidden);
    std::transform(hidden, hidden + count * inner, gates, hidden, std::multiplies());
    variant.gate(hidden, gates, count, inner);
  }
  multiply(down, hidden, nullptr, results);

  parallel_for(rows, [&](size_t row) {
    float* const sum = output + row * width;
    std::fill_n(sum, width, 0.f);
    for (int rank = 0; rank < top_k; ++rank) {
      const Choice choice = choices[row * top_k + rank];
      for (size_t at = 0; at < width; ++at) sum[at] += choice.share * results[choice.place * width + at];
    }
  });
}

}  // namespace trunkline
