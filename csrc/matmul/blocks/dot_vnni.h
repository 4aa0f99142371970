// GGUF weights times bytes, for AVX-512 with VNNI. See dot.h.
#pragma once

#include "matmul/blocks/byte_sums.h"

namespace trunkline {
namespace {

// Activations are bytes, with a scale for each 16.
template <int Weights, bool> struct ByteGroupDot {
  static constexpr int kRows = 6, kParts = Weights / 16;
  static constexpr bool kReadsStored = true;
  struct Inputs {
    uint32_t units[Weights / 4];
    float scales[kParts];
    float sum;  // of the rounded values
  };

  static float encode(const float* row, int count, int, Inputs* groups, int stride) {
    for (const float* const end = row + count; row < end; groups += stride) {
      Floats sum{};
      UNROLL for (int part = 0; part < kParts; ++part, row += kLanes) {
        const Floats x = load(row);
        const float scale = lane_max(magnitude(x)) * (1.f / INT8_MAX) + kTinyScale;
        const Floats codes = x / scale + kRounder - kRounder;  // NaN if `x` is not finite, and so is the sum
        write(groups->units + 4 * part, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(codes + kRounder)));
        groups->scales[part] = scale;
        sum = fma(codes, splat(scale), sum);
      }
      groups->sum = lane_sum(sum);
    }
    return 1;
  }

  template <int Rows, class Codes>
  static INLINE void add(const Inputs* x, const UnpackedGroup<Weights>& group, Codes codes_of, Floats (*totals)[2]) {
    Floats sums[Rows][2];
    UNROLL for (int part = 0; part < kParts; ++part) {
      __m512i products[Rows][2] = {};
      UNROLL for (int unit = 4 * part; unit < 4 * part + 4; ++unit) {
        const __m512i codes[2] = {__m512i(codes_of(unit, 0)), __m512i(codes_of(unit, 1))};
        UNROLL for (int row = 0; row < Rows; ++row) {
          const __m512i inputs = __m512i(broadcast(x[row].units + unit));
          UNROLL for (int v = 0; v < 2; ++v) products[row][v] = _mm512_dpbusd_epi32(products[row][v], codes[v], inputs);
        }
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (int v = 0; v < 2; ++v) {
          const Floats product = to_floats(Bits(products[row][v])), scale = splat(x[row].scales[part]);
          sums[row][v] = part ? fma(product, scale, sums[row][v]) : product * scale;
        }
      }
    }
    add_scaled(sums, x, group, totals);
  }
};

}  // namespace
}  // namespace trunkline
