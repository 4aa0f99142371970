#include "experts.h"

#include <algorithm>

#include "threads.h"

namespace trunkline {

void Experts::mix(const Variant& variant, const float* input, const float* logits, int rows, const Routing& routing,
                  float* output) const {
  const int experts = down.size(), top_k = routing.top_k, count = rows * top_k;
  const size_t inner = down[0].inputs, width = down[0].outputs;
  std::vector<Choice> choices(count);
  parallel_for(rows, [&](size_t row) { route(routing, logits + row * experts, experts, &choices[row * top_k]); });

  std::vector<RowGroup> groups(experts);
  std::vector<int32_t> starts(experts), places(count), sources(count);  // a place is among the sorted choices
  for (int at = 0; at < count; ++at) places[at] = groups[choices[at].expert].rows++;
  for (int expert = 1; expert < experts; ++expert) starts[expert] = starts[expert - 1] + groups[expert - 1].rows;
  for (int at = 0; at < count; ++at) sources[places[at] += starts[choices[at].expert]] = at / top_k;

  thread_local std::vector<float> memory;  // kept, since fresh pages would cost more than the sums below
  memory.resize(std::max(memory.size(), count * (inner + std::max(inner, width))));
  float *const hidden = memory.data(), *const results = hidden + count * inner;
  const auto multiply = [&](const Matrices& matrices, const float* from, const int32_t* order, float* to) {
    for (int expert = 0; expert < experts; ++expert) groups[expert].matrix = &matrices[expert];
    matrices[0].format->multiply({groups.data(), experts, from, order, to, activation.kind == Activation::gelu});
  };
  const auto add_bias = [&](float* row, const float* biases, int choice, size_t size) {
    if (biases) variant.add(row, biases + choices[choice].expert * size, size);
  };

  multiply(up, input, sources.data(), hidden);
  if (!up[0].gated) {
    float* const gates = gate.empty() ? hidden : results;
    if (!gate.empty()) multiply(gate, input, sources.data(), gates);
    for_each_row(count, [&](size_t at) {
      float *const gate_row = gates + places[at] * inner, *const up_row = hidden + places[at] * inner;
      add_bias(gate_row, gate_bias, at, inner);
      add_bias(up_row, up_bias, at, inner);
      variant.activate(gate_row, up_row, inner, activation, up_row);
    });
  }
  multiply(down, hidden, nullptr, results);

  parallel_for(rows, [&](size_t row) {
    float* const sum = output + row * width;
    std::fill_n(sum, width, 0.f);
    for (size_t at = row * top_k; at < (row + 1) * top_k; ++at) {
      float* const result = results + places[at] * width;
      const float share = choices[at].share;
      add_bias(result, down_bias, at, width);
      for (size_t column = 0; column < width; ++column) sum[column] += share * result[column];
    }
  });
}

}  // namespace trunkline
