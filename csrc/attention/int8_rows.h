// A head in an int8 pool: its codes, and then a float32 scale. See ChannelScales in kernels/interface.py.
#pragma once

#include "simd.h"

namespace trunkline {
namespace {

// As TRIED_PEAKS in kernels/interface.py: what a head's largest magnitude may become, before it is rounded.
constexpr int kTriedPeaks = 16;
constexpr float kHighestPeak = 127.4f, kPeakStep = 0.35f;

template <class T> constexpr bool kIsInt8 = __is_same(T, int8_t);

// From one slot to the next, in elements.
template <class T> constexpr int row_elements(int dim) { return kIsInt8<T> ? dim + kScaleBytes : dim; }

// As `with_type`, for a pool.
template <class Body> INLINE void with_pool_type(const Pool& pool, Body body) {
  return pool.dtype == Dtype::int8 ? body(static_cast<int8_t*>(nullptr)) : with_type(pool.dtype, body);
}

template <int Distance> constexpr int partner(int lane) { return lane ^ Distance; }

// The rounds of a Hadamard transform that stay inside a vector.
template <int Distance = 1> INLINE Floats butterflies(Floats x, int order) {
  if constexpr (Distance < kLanes) {
    if (Distance >= order) return x;
    const Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
    return butterflies<2 * Distance>(fma(x, signs, shuffled<partner<Distance>>(x, x)), order);
  }
  return x;
}

// An orthonormal Hadamard transform of `source(at)`, in blocks of the largest power of two that divides `dim`.
template <class Source> INLINE void hadamard(int dim, float* to, Source source) {
  const int order = dim & -dim;
  const float gain = 1 / __builtin_sqrtf(order);
  for (int at = 0; at < dim; at += kLanes) store(to + at, butterflies(source(at) * gain, order), dim - at);
  for (int distance = kLanes; distance < order; distance *= 2) {
    for (float* block = to; block < to + dim; block += 2 * distance) {
      for (float* low = block; low < block + distance; low += kLanes) {
        const Floats a = load(low), b = load(low + distance);
        store(low, a + b), store(low + distance, a - b);
      }
    }
  }
}

// Puts a query in the basis of the stored keys, which changes no score.
NOINLINE void to_stored_basis(const float* query, const float* channel_scales, int dim, float* to) {
  hadamard(dim, to, [=](int at) { return load(query + at, dim - at) * load(channel_scales + at, dim - at); });
}

// Undoes what was done to the values, on their weighted sum.
NOINLINE void from_stored_basis(float* head, const float* channel_scales, int dim) {
  hadamard(dim, head, [=](int at) { return load(head + at, dim - at); });
  for (int at = 0; at < dim; at += kLanes) {
    store(head + at, load(head + at, dim - at) * load(channel_scales + at, dim - at), dim - at);
  }
}

// The factor with which a head loses least to rounding. Each lane tries one.
INLINE float best_factor(const float* head, int dim, float largest) {
  constexpr int kVectors = kTriedPeaks / kLanes;
  Floats peaks[kVectors], factors[kVectors], errors[kVectors] = {};
  UNROLL for (int v = 0; v < kVectors; ++v) {
    peaks[v] = kHighestPeak - __builtin_convertvector(lane_numbers() + v * kLanes, Floats) * kPeakStep;
    factors[v] = peaks[v] / largest;
  }
  for (int at = 0; at < dim; ++at) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats exact = head[at] * factors[v], error = exact + kRounder - kRounder - exact;
      errors[v] = fma(error, error, errors[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) errors[v] /= peaks[v] * peaks[v];
  float least = errors[0][0], best = factors[0][0];
  for (int tried = 1; tried < kTriedPeaks; ++tried) {
    const float error = errors[tried / kLanes][tried % kLanes];
    best = error < least ? factors[tried / kLanes][tried % kLanes] : best;
    least = min(error, least);
  }
  return best;
}

// `work` has room for a head. One that is not finite gets a scale of NaN.
NOINLINE void encode_head(const float* head, const float* channel_scales, int dim, float* work, int8_t* row) {
  hadamard(dim, work, [=](int at) { return load(head + at, dim - at) / load(channel_scales + at, dim - at); });
  Floats largest = splat(0x1p-100f);
  for (int at = 0; at < dim; at += kLanes) largest = max(largest, magnitude(load(work + at, dim - at)));
  const float factor = all_finite(work, dim) ? best_factor(work, dim, lane_max(largest)) : __builtin_nanf("");
  for (int at = 0; at < dim; ++at) {
    const float rounded = work[at] * factor + kRounder;
    row[at] = int8_t(read<uint32_t>(&rounded));
  }
  write(row + dim, 1 / factor);
}

}  // namespace
}  // namespace trunkline
