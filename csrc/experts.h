// A layer of routed experts. Rows are sorted by expert, so that each of the two matmuls is one parallel loop.
#pragma once

#include <vector>

#include "api.h"

namespace trunkline {

struct Experts {
  std::vector<Matrix> gate_up, down;

  void mix(const float* input, const float* logits, int rows, int top_k, bool rescale, float* output) const;
};

}  // namespace trunkline
