// Chooses each row's experts from its router's logits.
#pragma once

namespace trunkline {

// As in kernels/interface.py.
struct Routing {
  int top_k;
  bool rescale;
  const float* scales;        // null for none
  const float* sigmoid_bias;  // null for a softmax
  int groups, top_groups;
};

struct Choice {
  int expert;
  float share;
};

// Makes `top_k` choices, the most preferred first.
void route(const Routing&, const float* logits, int experts, Choice* choices);

}  // namespace trunkline
