// Quicker AVX2 kernels for Q4_K and Q6_K, of which most files are made.
//
// Their groups' scales are whole multiples of the block's, so a block is summed in integers and scaled once. As in
// dot_avx2.h, products add up in two 16-bit sums for each column. Here those are of two groups, a pair, which halves
// the number of sums to widen. A group's activations have one scale: their block's, times a whole multiplier.
#pragma once

#include "matmul/blocks/dot.h"

namespace trunkline {
namespace {

// A type whose pairs of groups are packed with two codes of one, two of the other, and so on.
template <class Plain> struct Paired : Plain {
  static constexpr int kGroupWeights = Plain::kGroupWeights, kGroupWords = kGroupWeights / 4;

  static INLINE void interleave(const void* first, const void* second, uint32_t* to) {
    UNROLL for (int at = 0; at < kGroupWords; at += 4) {
      const __m128i a = read<__m128i>(static_cast<const uint32_t*>(first) + at);
      const __m128i b = read<__m128i>(static_cast<const uint32_t*>(second) + at);
      write(to + 2 * at, _mm_unpacklo_epi16(a, b));
      write(to + 2 * at + 4, _mm_unpackhi_epi16(a, b));
    }
  }

  static INLINE void repack(uint32_t* words) {
    uint32_t plain[64], paired[64];
    Plain::read_codes(words, plain);
    for (int at = 0; at < 64; at += 2 * kGroupWords) interleave(plain + at, plain + at + kGroupWords, paired + at);
    Plain::write_codes(paired, words);
  }

  static INLINE int place(int weight) {
    const int group = weight / kGroupWeights, at = weight % kGroupWeights;
    return group / 2 * 2 * kGroupWeights + at / 2 * 4 + group % 2 * 2 + at % 2;
  }
};

template <class Plain> struct PairKernels {
  using Type = Paired<Plain>;
  static constexpr int kParts = 1, kRows = 6, kStoredRows = 4;
  static constexpr int kGroups = Type::kGroups, kPairs = kGroups / 2, kPairUnits = Type::kGroupWeights / 2;
  static constexpr int kRuns = Type::kWeights / Type::kRunWeights, kRunPairs = kPairs / kRuns;
  // A centered type's 16-bit sums start from minus its zero times the activations' sum, and need no offsets.
  static constexpr bool kCentered = Type::kZero > 0;

  struct Inputs {
    uint32_t units[kPairs * kPairUnits];
    int16_t multipliers[kGroups];
    int16_t starts[kCentered ? kGroups : 0];
    float sums[kCentered ? 0 : kGroups];  // of the rounded values
    float scale;
  };

  struct Scales {
    Bits factors[kPairs][2];  // two in each lane
    Floats block[2], offsets[kCentered ? 0 : kGroups][2];
  };

  struct Unpacked : Scales {
    Bits units[kPairs * kPairUnits][2];
  };

  static float encode(const float* row, int count, Inputs* blocks, int stride) {
    for (int at = 0; at < count; at += Type::kWeights, blocks += stride) encode_block(row + at, *blocks);
    return 1;
  }

  static NOINLINE void unpack(Block<Type> block, int blocks, Unpacked* to) {
    NO_UNROLL for (; blocks > 0; --blocks, block = block + 1, ++to) {
      read_scales(block, *to);
      Block<Type> run = block;
      NO_UNROLL for (int first = 0; first < kPairs * kPairUnits; first += kRunPairs * kPairUnits, run.skip_run()) {
        UNROLL for (int unit = 0; unit < kRunPairs * kPairUnits; ++unit) {
          UNROLL for (int v = 0; v < 2; ++v) to->units[first + unit][v] = Type::codes(run.from(v * kLanes), 4 * unit);
        }
      }
    }
  }

  template <int Rows>
  static NOINLINE void multiply_unpacked(const Inputs* x, const Unpacked* block, int blocks, Floats (*totals)[2]) {
    NO_UNROLL for (; blocks > 0; --blocks, ++block, x += Rows) {
      Bits sums[Rows][2];
      clear(sums);
      NO_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        constexpr int kShare = Rows * sizeof(Inputs) / kPairs;  // of the next block's inputs, to prefetch
        const char* const next = reinterpret_cast<const char*>(x + Rows) + pair * kShare;
        UNROLL for (int at = 0; at < kShare; at += 64) __builtin_prefetch(next + at);
        add_pair(x, *block, pair, [=](int unit, int v) { return block->units[pair * kPairUnits + unit][v]; }, sums);
      }
      add_block(x, *block, sums, totals);
    }
  }

  template <int Rows>
  static NOINLINE void multiply_stored(const Inputs* x, Block<Type> block, int blocks, Floats (*__restrict totals)[2]) {
    NO_UNROLL for (; blocks > 0; --blocks, block = block + 1, x += Rows) {
      Scales scales;
      block.prefetch_rest();
      read_scales(block, scales);
      Bits sums[Rows][2];
      clear(sums);
      Block<Type> run = block;
      NO_UNROLL for (int first = 0; first < kPairs; first += kRunPairs, run.skip_run()) {
        UNROLL for (int pair = 0; pair < kRunPairs; ++pair) {
          run.forget();
          run.prefetch_run(2 * pair);
          run.prefetch_run(2 * pair + 1);
          add_pair(x, scales, first + pair, [&](int unit, int v) INLINED {
            if (v == 0 && Rows > 2) run.forget();
            return Type::codes(run.from(v * kLanes), 4 * (pair * kPairUnits + unit));
          }, sums);
        }
      }
      add_block(x, scales, sums, totals);
    }
  }

 private:
  // What keeps a multiplier times a factor within 16 bits, and a block's sum within 32.
  static constexpr int kLargestMultiplier = INT16_MAX / Type::kLargestFactor;
  static constexpr int kMultipliersTotal = UINT16_MAX / Type::kLargestFactor;

  // The least scale that keeps a group's activations within a byte, and its sum within 16 bits.
  static INLINE float finest_step(const float* x) {
    Floats largest{}, sum{}, magnitudes{};
    UNROLL for (int at = 0; at < Type::kGroupWeights; at += kLanes) {
      largest = max(largest, magnitude(load(x + at))), sum += load(x + at), magnitudes += magnitude(load(x + at));
    }
    constexpr float kRoom = INT16_MAX / (kCentered ? Type::kZero : Type::kLargestCode) - Type::kGroupWeights / 2;
    const float total = kCentered ? lane_sum(magnitudes) : (lane_sum(magnitudes) + __builtin_fabsf(lane_sum(sum))) / 2;
    return max(lane_max(largest) * (1.f / INT8_MAX), total * (1 / kRoom));  // not finite, if any of `x` is not
  }

  static INLINE void encode_block(const float* x, Inputs& to) {
    float steps[kGroups], coarsest = 0, total = 0;
    for (int group = 0; group < kGroups; ++group) {
      steps[group] = finest_step(x + group * Type::kGroupWeights);
      coarsest = max(coarsest, steps[group]);
      total += steps[group];
    }
    const float scale = max(coarsest / (kLargestMultiplier - 1), total / (kMultipliersTotal - kGroups)) + kTinyScale;
    to.scale = scale + total * 0;
    __m256i bytes[kGroups];
    for (int group = 0; group < kGroups; ++group, x += Type::kGroupWeights) {
      const float multiplier = __builtin_floorf(min(steps[group] / scale, kLargestMultiplier - 1.f)) + 1;
      const float step = scale * multiplier, inverse = 1 / step;
      __m256i codes[4] = {};
      UNROLL for (int at = 0; at < Type::kGroupWeights; at += kLanes) {
        codes[at / kLanes] = _mm256_cvtps_epi32(load(x + at) * inverse);
      }
      bytes[group] = narrowed(codes);
      const uint32_t sum = lane_sum(Bits(codes[0]) + Bits(codes[1]) + Bits(codes[2]) + Bits(codes[3]));
      to.multipliers[group] = multiplier;
      if constexpr (kCentered) {
        to.starts[group] = -Type::kZero * sum;
      } else {
        to.sums[group] = int32_t(sum) * step;
      }
    }
    for (int pair = 0; pair < kPairs; ++pair) {
      Type::interleave(bytes + 2 * pair, bytes + 2 * pair + 1, to.units + pair * kPairUnits);
    }
  }

  static INLINE void read_scales(Block<Type> block, Scales& to) {
    UNROLL for (int v = 0; v < 2; ++v) {
      const Block<Type> b = block.from(v * kLanes);
      Floats offsets[kGroups];  // all are read before any is written, or each would convert the block's again
      UNROLL for (int group = 0; group < kGroups && !kCentered; ++group) offsets[group] = Type::offset(b, group);
      to.block[v] = Type::block_scale(b);
      UNROLL for (int first = 0; first < kGroups; first += 4) {
        const Bits four = Type::factors(b, first);
        UNROLL for (int half = 0; half < 2; ++half) to.factors[first / 2 + half][v] = widened_half(four, half);
      }
      UNROLL for (int group = 0; group < kGroups && !kCentered; ++group) to.offsets[group][v] = offsets[group];
    }
  }

  // Two of each lane's four signed bytes, in 16 bits each.
  static INLINE Bits widened_half(Bits bytes, int half) {
    const Ints high_bytes = 0x01800080 + (lane_numbers() % 4 * 4 + 2 * half) * 0x01000100;
    return Bits(Shorts(_mm256_shuffle_epi8(__m256i(bytes), __m256i(high_bytes))) >> 8);
  }

  template <int Rows> static INLINE void clear(Bits (&sums)[Rows][2]) {
    Bits zero{};
    pin(zero);  // or this would become a slow string instruction
    for_each_sum<Rows>([&](int row, int v) INLINED { sums[row][v] = zero; });
  }

  template <int Rows, class Codes>
  static INLINE void add_pair(const Inputs* x, const Scales& scales, int pair, Codes codes_of, Bits (&sums)[Rows][2]) {
    const auto of_pair = [=](const int16_t* all) { return broadcast(reinterpret_cast<const uint32_t*>(all) + pair); };
    Bits chains[Rows][2];
    if constexpr (kCentered) {
      for_each_sum<Rows>([&](int row, int v) INLINED { chains[row][v] = of_pair(x[row].starts); });
    }
    add_chain<kPairUnits, kCentered>([=](int row) { return x[row].units + pair * kPairUnits; }, codes_of, chains);
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Shorts multipliers = Shorts(of_pair(x[row].multipliers));
      UNROLL for (int v = 0; v < 2; ++v) {
        pin(chains[row][v] = widened(chains[row][v], Bits(Shorts(scales.factors[pair][v]) * multipliers)));
      }
    }
    const auto kept = Rows > 2 ? kept_in_memory(sums) : sums;  // two rows leave registers for them
    for_each_sum<Rows>([&](int row, int v) INLINED { kept[row][v] += chains[row][v]; });
  }

  template <int Rows>
  static INLINE void add_block(const Inputs* x, const Scales& scales, const Bits (&sums)[Rows][2],
                               Floats (*totals)[2]) {
    totals = kept_in_memory(totals);
    Floats results[Rows][2];
    for_each_sum<Rows>([&](int row, int v) INLINED {
      const Floats scale = scales.block[v] * broadcast(&x[row].scale);
      pin(results[row][v] = fma(to_floats(sums[row][v]), scale, totals[row][v]));
    });
    UNROLL for (int group = 0; group < kGroups && !kCentered; ++group) {
      const Floats offsets[2] = {scales.offsets[group][0], scales.offsets[group][1]};
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats inputs_sum = broadcast(x[row].sums + group);
        UNROLL for (int v = 0; v < 2; ++v) pin(results[row][v] = fma(inputs_sum, offsets[v], results[row][v]));
      }
    }
    for_each_sum<Rows>([&](int row, int v) INLINED { totals[row][v] = results[row][v]; });
  }
};

}  // namespace
}  // namespace trunkline
