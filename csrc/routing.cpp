#include "routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "threads.h"

namespace trunkline {
namespace {

// Puts the places of the `most` largest scores at the front of `ranked`. The first of equals wins, and NaN loses.
void rank(const float* scores, int count, int most, int* ranked) {
  const auto key = [=](int at) { return std::pair(std::isnan(scores[at]) ? INFINITY : -scores[at], at); };
  std::iota(ranked, ranked + count, 0);
  std::partial_sort(ranked, ranked + most, ranked + count, [&](int a, int b) { return key(a) < key(b); });
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// A group is worth its two best experts.
void rule_out_groups(const Routing& routing, int experts, float* preferences, float* worths, int* ranked) {
  const int size = experts / routing.groups;
  for (int group = 0; group < routing.groups; ++group) {
    const float* const members = preferences + group * size;
    rank(members, size, 2, ranked);
    worths[group] = members[ranked[0]] + members[ranked[1]];
  }
  rank(worths, routing.groups, routing.top_groups, ranked);
  for (int at = routing.top_groups; at < routing.groups; ++at) {
    std::fill_n(preferences + ranked[at] * size, size, -INFINITY);
  }
}

}  // namespace

void route(const Routing& routing, const float* logits, int experts, Choice* choices) {
  int* ranked;
  float *preferences, *worths;
  lay_out_scratch(Scope::task, [&](Arena& arena) {
    ranked = arena.take<int>(experts);
    preferences = arena.take<float>(experts);
    worths = arena.take<float>(routing.groups);
  });
  const float* const bias = routing.sigmoid_bias;
  if (bias) {
    for (int expert = 0; expert < experts; ++expert) preferences[expert] = sigmoid(logits[expert]) + bias[expert];
    if (routing.top_groups < routing.groups) rule_out_groups(routing, experts, preferences, worths, ranked);
  }
  rank(bias ? preferences : logits, experts, routing.top_k, ranked);

  const auto weight = [=](int at) {
    return bias ? sigmoid(logits[ranked[at]]) : std::exp(logits[ranked[at]] - logits[ranked[0]]);
  };
  float total = 1;
  if (routing.rescale || !bias) {
    total = 1e-20f;  // sigmoids may all be zero
    for (int at = 0; at < (routing.rescale ? routing.top_k : experts); ++at) total += weight(at);
  }
  for (int at = 0; at < routing.top_k; ++at) {
    choices[at] = {ranked[at], weight(at) / total * (routing.scales ? routing.scales[ranked[at]] : 1)};
  }
}

}  // namespace trunkline
