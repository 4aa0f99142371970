// 8-bit weights. Each is worth its row's scale times its group's multiplier, a small whole number: so they
// widen exactly to 16-bit integers or to floats, and a sum runs along the whole row with no rescaling.
#pragma once

#include "matmul/dot.h"

namespace trunkline {
namespace {

constexpr int kGroupInputs = 64;
// Rounding may lengthen a row by sqrt(kGroupInputs) / 254, and it must stay within kScaledLength.
constexpr float kInt8Length = 44000;

template <class Dot> struct Int8 {
  struct Stored {
    int8_t parts[Dot::kDepth];
  };
  static constexpr int kGroupVectors = vectors_for<Dot>(kGroupInputs);

  // A vector of columns' multipliers, as `widen` wants them.
  static INLINE Bits spread(const uint8_t* multipliers) {
    const Ints each = load_bytes(reinterpret_cast<const int8_t*>(multipliers)) & 0xff;
    return Dot::kDepth == 2 ? Bits(each | each << 16) : Bits(__builtin_convertvector(each, Floats));
  }

  static INLINE Bits widen(const Stored* units, Bits multipliers) {
    if constexpr (Dot::kDepth == 2) {
      return Bits(Dot::load_bytes(units) * Shorts(multipliers));
    } else {
      return Bits(__builtin_convertvector(load_bytes(units->parts), Floats) * Floats(multipliers));
    }
  }

  // As `encode_column`. A column's multipliers lie kPanelWidth apart.
  template <class T, int Count>
  static Encoding encode_column(const T* row, int count, Stored* column, Dealt<Count> dealt, uint8_t* multipliers) {
    const float scale = safe_scale(row, count, kInt8Length, kLargestElement);
    Bits excess{};
    float multiplier = 0;
    for (int vector = 0; vector < vectors_for<Dot>(count); ++vector) {
      const int first = vector * Dot::kDepth * kLanes;
      if (first % kGroupInputs == 0) {
        multiplier = least_multiplier(row + first, min(kGroupInputs, count - first), scale);
        multipliers[first / kGroupInputs * kPanelWidth] = multiplier;
      }
      Floats parts[Dot::kDepth];
      for (int part = 0, at = first; part < Dot::kDepth; ++part, at += kLanes) {
        const Floats rounded = fma(load(row + at, count - at), splat(1 / (scale * multiplier)), splat(kRounder));
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          column[dealt.offset(vector, lane)].parts[part] = Ints(rounded)[lane];
        }
        parts[part] = (rounded - kRounder) * multiplier;
      }
      if constexpr (Dot::kScaled) excess += Dot::excess(Dot::encode(parts));
    }
    return {scale, lane_sum(excess)};
  }

 private:
  template <class T> static INLINE float least_multiplier(const T* group, int count, float scale) {
    Floats largest{};
    for (int at = 0; at < count; at += kLanes) largest = max(largest, magnitude(load(group + at, count - at)));
    return min(__builtin_floorf(lane_max(largest) / (INT8_MAX * scale)) + 1, kLargestElement / INT8_MAX);
  }
};

}  // namespace
}  // namespace trunkline
