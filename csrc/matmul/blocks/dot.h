// The product of one group of GGUF weights and a tile of rows, in each arithmetic.
//
// Each has `Inputs`, which is one row's activations for one group; `encode`, which makes those for a whole row and
// returns what its results must be multiplied by; and `add`. Nothing depends on another row, and each result adds up
// its groups in order, so a row's result is the same to the bit in any batch.
#pragma once

#include "matmul/blocks/panels.h"

#if defined(__AVX512VNNI__)
#include "matmul/blocks/dot_vnni.h"
#elif defined(__AVX2__)
#include "matmul/blocks/dot_avx2.h"
#endif

namespace trunkline {
namespace {

// float32, on the weights' exact values.
template <int Weights> struct FloatGroupDot {
  static constexpr int kRows = kSumRegisters / 2 - 1;
  static constexpr bool kReadsStored = false;
  struct Inputs {
    float values[Weights];
  };

  static float encode(const float* row, int count, int, Inputs* groups, int stride) {
    for (int at = 0; at < count; at += Weights, groups += stride) memcpy(groups->values, row + at, sizeof(Inputs));
    return 1;
  }

  template <int Rows, class Codes>
  static INLINE void add(const Inputs* x, const UnpackedGroup<Weights>& group, Codes, Floats (*totals)[2]) {
    Floats sums[Rows][2] = {};
    NO_UNROLL for (int unit = 0; unit < Weights / 4; ++unit) {
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        const Floats weights[2] = {group.weights(unit, byte, 0), group.weights(unit, byte, 1)};
        UNROLL for (int row = 0; row < Rows; ++row) {
          const Floats input = splat(x[row].values[4 * unit + byte]);
          UNROLL for (int v = 0; v < 2; ++v) sums[row][v] = fma(weights[v], input, sums[row][v]);
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < 2; ++v) totals[row][v] += sums[row][v];
    }
  }
};

#if !defined(__AVX2__)
template <int Weights, bool> using ByteGroupDot = FloatGroupDot<Weights>;
#endif

}  // namespace
}  // namespace trunkline
