// A layer of routed experts. Rows are sorted by expert, so that each of its matmuls is one parallel loop.
#pragma once

#include <vector>

#include "api.h"
#include "routing.h"

namespace trunkline {

using Matrices = std::vector<Matrix>;

struct Experts {
  // If `gate` is empty, `up` is either a gated matrix, which applies the activation itself, or has no gate at all.
  Matrices gate, up, down;
  Activation activation;
  const float *gate_bias, *up_bias, *down_bias;  // each [experts, outputs], or all null

  void mix(const Variant&, const float* input, const float* logits, int rows, const Routing&, float* output) const;
};

}  // namespace trunkline
