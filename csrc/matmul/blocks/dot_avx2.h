// GGUF weights times bytes, for AVX2. See dot.h.
#pragma once

#include "matmul/blocks/byte_sums.h"

namespace trunkline {
namespace {

// Combines each lane with the one whose number differs in `Bit`.
template <int Bit, class Combine> INLINE Floats fold(Floats x, Combine combine) {
  Floats others;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) others[lane] = x[lane ^ Bit];
  return combine(x, others);
}
constexpr auto kAdd = [](Floats a, Floats b) { return a + b; };
constexpr auto kLarger = [](Floats a, Floats b) { return max(a, b); };

INLINE __m256i narrowed(const __m256i (&integers)[4]) {
  const __m256i low = _mm256_packs_epi32(integers[0], integers[1]), high = _mm256_packs_epi32(integers[2], integers[3]);
  return _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// These three work on two 16-bit sums in each lane.
INLINE Bits multiplied(Bits codes, Bits inputs) { return Bits(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs))); }
INLINE Bits added(Bits a, Bits b) { return Bits(Shorts(a) + Shorts(b)); }
INLINE Bits widened(Bits sums, Bits multipliers) {
  return Bits(_mm256_madd_epi16(__m256i(sums), __m256i(multipliers)));
}

// Sums `Units` products of codes and each row's activations in 16 bits. It adds to `sums` if they are `Started`.
template <int Units, bool Started, int Rows, class UnitsOf, class Codes>
INLINE void add_chain(UnitsOf units_of, Codes codes_of, Bits (&sums)[Rows][2]) {
  UNROLL for (int unit = 0; unit < Units; ++unit) {
    const Bits codes[2] = {codes_of(unit, 0), codes_of(unit, 1)};
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Bits inputs = broadcast(units_of(row) + unit);
      Bits products[2];
      UNROLL for (int v = 0; v < 2; ++v) pin(products[v] = multiplied(codes[v], inputs));
      UNROLL for (int v = 0; v < 2; ++v) {
        pin(sums[row][v] = Started || unit ? added(sums[row][v], products[v]) : products[v]);
      }
    }
  }
}

// Activations are bytes. vpmaddubsw multiplies them by codes into 16-bit sums, two to a column, and a chain of its
// results is added in 16 bits. Then vpmaddwd widens both sums, and multiplies each by a 16-bit number at no cost.
// So the activations that share a sum have a scale of their own: their row's, times that multiplier.
//
// A sum cannot overflow, because that scale keeps the positive activations' total, and the negative ones', within
// 32,767 over the largest code. For narrow codes this seldom binds and a chain is a whole group, with a scale for each
// 16 or 8 activations. Wide codes have chains of two, with a scale for each 4.
template <int Weights, bool WideCodes> struct ByteGroupDot {
  static constexpr int kRows = WideCodes ? 4 : 6;
  static constexpr int kChainInputs = WideCodes ? 8 : Weights, kChains = Weights / kChainInputs;
  static constexpr bool kReadsStored = true;
  struct Inputs {
    uint32_t units[Weights / 4];
    uint32_t multipliers[kChains];  // a pair in each
    float sum;                      // of the rounded values, over the row's scale
  };

  static float encode(const float* row, int count, int largest_code, Inputs* groups, int stride) {
    Floats* const steps = reinterpret_cast<Floats*>(scratch(count / kChainInputs * sizeof(Floats)));
    const float largest_total = INT16_MAX / largest_code - kChainInputs / 4;  // less what rounding may add
    Floats coarsest{}, not_finite{};
    for (int chain = 0; chain < count / kChainInputs; ++chain) {
      steps[chain] = finest_steps(row + chain * kChainInputs, largest_total);
      coarsest = max(coarsest, steps[chain]);
      not_finite += steps[chain] * 0;
    }
    const float scale = lane_max(coarsest) / (INT16_MAX / kChains - 1) + kTinyScale;
    for (int at = 0; at < count; at += Weights, groups += stride) {
      round_group(row + at, steps + at / kChainInputs, 1 / scale, *groups);
    }
    return scale + lane_sum(not_finite);
  }

  template <int Rows, class Codes>
  static INLINE void add(const Inputs* x, const UnpackedGroup<Weights>& group, Codes codes_of, Floats (*totals)[2]) {
    Bits sums[Rows][2];
    WideCodes ? sum_short_chains(x, codes_of, sums) : sum_one_chain(x, codes_of, sums);
    Floats floats[Rows][2];
    for_each_sum<Rows>([&](int row, int v) INLINED { pin(floats[row][v] = to_floats(sums[row][v])); });
    add_scaled(floats, x, group, totals);
  }

 private:
  // Each lane gets the least scale that suits the sum to which it belongs.
  static INLINE Floats finest_steps(const float* chain, float largest_total) {
    Floats largest{}, sum{}, magnitudes{};
    UNROLL for (int at = 0; at < kChainInputs; at += kLanes) {
      const Floats x = load(chain + at);
      largest = max(largest, magnitude(x)), sum += x, magnitudes += magnitude(x);
    }
    const auto over_sum = [](Floats x, auto combine) { return fold<4>(fold<1>(x, combine), combine); };
    const Floats twice_larger_total = over_sum(magnitudes, kAdd) + magnitude(over_sum(sum, kAdd));
    return max(over_sum(largest, kLarger) * (1.f / INT8_MAX), twice_larger_total * (0.5f / largest_total));
  }

  static INLINE void round_group(const float* x, const Floats* steps, float inverse_scale, Inputs& group) {
    __m256i codes[4] = {};
    Floats sum{};
    UNROLL for (int chain = 0; chain < kChains; ++chain) {
      const Floats multipliers = _mm256_floor_ps(steps[chain] * inverse_scale) + 1;
      const Floats inverse = inverse_scale / multipliers;
      const Bits whole = Bits(_mm256_cvtps_epi32(multipliers));
      group.multipliers[chain] = whole[0] | whole[2] << 16;
      UNROLL for (int at = chain * kChainInputs; at < (chain + 1) * kChainInputs; at += kLanes) {
        codes[at / kLanes] = _mm256_cvtps_epi32(load(x + at) * inverse);
        sum = fma(to_floats(Bits(codes[at / kLanes])), multipliers, sum);
      }
    }
    const __m256i bytes = narrowed(codes);
    memcpy(group.units, &bytes, Weights);
    group.sum = lane_sum(sum);
  }

  template <int Rows, class Codes>
  static INLINE void sum_one_chain(const Inputs* x, Codes codes_of, Bits (&sums)[Rows][2]) {
    add_chain<Weights / 4, false>([=](int row) { return x[row].units; }, codes_of, sums);
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Bits multipliers = broadcast(x[row].multipliers);
      UNROLL for (int v = 0; v < 2; ++v) pin(sums[row][v] = widened(sums[row][v], multipliers));
    }
  }

  template <int Rows, class Codes>
  static INLINE void sum_short_chains(const Inputs* x, Codes codes_of, Bits (&sums)[Rows][2]) {
    UNROLL for (int unit = 0; unit < Weights / 4; unit += 2) {
      const Bits codes[2][2] = {{codes_of(unit, 0), codes_of(unit, 1)},
                                {codes_of(unit + 1, 0), codes_of(unit + 1, 1)}};
      UNROLL for (int row = 0; row < Rows; ++row) {
        Bits products[2][2];
        UNROLL for (int step = 0; step < 2; ++step) {
          const Bits inputs = broadcast(x[row].units + unit + step);
          UNROLL for (int v = 0; v < 2; ++v) pin(products[step][v] = multiplied(codes[step][v], inputs));
        }
        UNROLL for (int v = 0; v < 2; ++v) pin(products[0][v] = added(products[0][v], products[1][v]));
        const Bits multipliers = broadcast(x[row].multipliers + unit / 2);
        UNROLL for (int v = 0; v < 2; ++v) pin(products[0][v] = widened(products[0][v], multipliers));
        UNROLL for (int v = 0; v < 2; ++v) pin(sums[row][v] = unit ? sums[row][v] + products[0][v] : products[0][v]);
      }
    }
  }
};

}  // namespace
}  // namespace trunkline
