// How a whole block of bfloat16 keys and values becomes 16-bit integers.
//
// Each channel has a scale: what the integer 1 is worth. That is the power of two that suits its largest magnitude in
// the block, so elements of a 32nd of that or more stay exact. Only a query that sees all of the block uses these
// scales, so they hold nothing from a later token.
#pragma once

#include "attention/block.h"

namespace trunkline {
namespace {

// Winograd's identity adds an element of each operand, and those must sum to under 2^15.
constexpr int kValueBits = 13, kMostKeyBits = 13;  // beside the sign
constexpr float kQueryLength = 24000;              // at most
constexpr float kMostTotalWeight = 262000;         // times a value, and with room for rounding, is under 2^31

class BlockScales {
 public:
  Floats *key_scales, *value_scales;

  explicit BlockScales(int vectors) : vectors_(vectors) {
    // By Cauchy-Schwarz, no score then overflows, even with the query's excess.
    const float largest = (0.99f * 0x1p31f / kQueryLength - kQueryLength / 2) / __builtin_sqrtf(vectors * kLanes);
    while (1 << key_bits_ > largest) --key_bits_;
  }

  void lay_out(Arena& arena) {
    key_scales = arena.take<Floats>(vectors_);
    value_scales = arena.take<Floats>(vectors_);
    rounders_ = arena.take<Floats>(2 * vectors_);
    largest_ = arena.take<Shorts>(vectors_ / 2);
  }

  // False if a key is not finite, or nearly not.
  bool measure_keys(BlockRows<Bfloat16>& keys, Prefetcher& ahead) const {
    return measure(keys, key_bits_, key_scales, rounders_, ahead);
  }

  // False too if a value is so large that it would leave the others too few bits.
  NOINLINE bool measure_values(BlockRows<Bfloat16>& values, Prefetcher& ahead) const {
    if (!measure(values, kValueBits, value_scales, rounders_ + vectors_, ahead)) return false;
    Shorts uneven{};
    for (int pair = 0; pair < vectors_ / 2; ++pair) {
      Shorts typical{};  // the geometric mean of a sample, since a float's bits are nearly its logarithm
      UNROLL for (int key = 0; key < kBlockKeys; key += kBlockKeys >> kSampleBits) {
        typical += magnitudes(values[key] + pair * kPanelWidth) >> kSampleBits;
      }
      uneven |= largest_[pair] - typical > kMostValueRange;
    }
    return !any(Ints(uneven) != 0);
  }

 private:
  // In bfloat16's bits. From its typical value to its largest, a Gaussian channel spans 2.4 doublings.
  static constexpr int16_t kDoubling = 0x80, kMostValueRange = 8 * kDoubling;
  static constexpr int16_t kTiny = (127 - 100) * kDoubling, kHuge = (127 + 100) * kDoubling;
  static constexpr int kSampleBits = 4;

  // As integers they are in the same order, with NaN the largest.
  static INLINE Shorts magnitudes(const Bfloat16* pair) { return read<Shorts>(pair) & 0x7fff; }

  NOINLINE bool measure(BlockRows<Bfloat16>& rows, int bits, Floats* scales, Floats* rounders,
                        Prefetcher& ahead) const {
    for_each_run(vectors_, [&](int first, auto run) INLINED { find_largest<run.value / 2>(rows, first / 2, ahead); });
    Shorts huge{};
    for (int v = 0; v < vectors_; ++v) {
      const Shorts largest = max(largest_[v / 2], Shorts{} + kTiny);
      huge |= largest > kHuge;
      scales[v] = half_of(Bits((largest & -kDoubling) - int16_t((bits - 1) * kDoubling)), v % 2);
      rounders[v] = scales[v] * kRounder;
    }
    rows.rounders = rounders;
    return !any(Ints(huge) != 0);
  }

  template <int Pairs>
  INLINE void find_largest(const BlockRows<Bfloat16>& rows, int first, Prefetcher& prefetcher) const {
    const BlockRows<Bfloat16> part = rows.from(first * kPanelWidth);
    Prefetcher ahead = prefetcher;
    Shorts largest[Pairs] = {};
    NO_UNROLL for (int key = 0; key < kBlockKeys; key += 8) {
      ahead.advance();
      UNROLL for (int row = 0; row < 8; ++row) {
        const Bfloat16* const elements = part.row(key, row);
        UNROLL for (int at = 0; at < Pairs; ++at) {
          pin(largest[at] = max(largest[at], magnitudes(elements + at * kPanelWidth)));
        }
      }
    }
    UNROLL for (int at = 0; at < Pairs; ++at) largest_[first + at] = largest[at];
    prefetcher.continue_from(ahead);
  }

  const int vectors_;
  int key_bits_ = kMostKeyBits;
  Floats* rounders_;
  Shorts* largest_;  // of each channel, for the rows last measured
};

}  // namespace
}  // namespace trunkline
