// A layer of routed experts. Rows are sorted by expert, so that each of the two matmuls is one parallel loop.
#pragma once

#include <vector>

#include "api.h"

namespace trunkline {

using Matrices = std::vector<Matrix>;

struct Experts {
  Matrices gate, up, down;  // `gate` is a gated matrix and `up` is empty, unless the two differ in format

  void mix(const Variant&, const float* input, const float* logits, int rows, int top_k, bool rescale,
           float* output) const;
};

}  // namespace trunkline
