// Reads a head's elements two vectors at a time, in "pair order": whichever order is cheapest for the pool's dtype.
// For bfloat16 and int8 that is the even elements and then the odd ones. Queries and results are in the same order.
#pragma once

#include "attention/int8_rows.h"
#include "matmul/dot.h"

namespace trunkline {
namespace {

constexpr int head_vectors(int dim) { return 2 * ceil_div(dim, kPanelWidth); }

// Calls `body(first, count)` on runs of a head's vectors, with the count as a constant.
template <int Longest = 8, class Body> INLINE void for_each_run(int vectors, Body body) {
  int first = 0;
  NO_UNROLL for (; first + Longest <= vectors; first += Longest) body(first, Constant<Longest>{});
  NO_UNROLL for (; Longest > 2 && first < vectors; first += 2) body(first, Constant<2>{});
}

template <class T> INLINE Floats load_half(const T* pair, int half) { return load(pair + half * kLanes); }

INLINE Floats half_of(Bits pairs, int half) { return Floats(half ? pairs & 0xffff0000 : pairs << 16); }
INLINE Floats load_half(const Bfloat16* pair, int half) { return half_of(read<Bits>(pair), half); }

INLINE Shorts load_codes(const int8_t* pair) {
#if defined(__AVX2__)
  return Int16Dot::load_bytes(pair);
#else
  // By a shuffle, as in `load_bytes`.
  typedef int8_t Bytes __attribute__((vector_size(16)));
  typedef int64_t Longs __attribute__((vector_size(16)));
  const Bytes b = Bytes(Longs{read<int64_t>(pair)});
  const Bytes doubled{b[0], b[0], b[1], b[1], b[2], b[2], b[3], b[3], b[4], b[4], b[5], b[5], b[6], b[6], b[7], b[7]};
  return Shorts(doubled) >> 8;
#endif
}

INLINE Floats load_half(const int8_t* pair, int half) {
  const Bits codes = Bits(load_codes(pair));
  return __builtin_convertvector(Ints(half ? codes : codes << 16) >> 16, Floats);
}

template <class T> constexpr bool kSplitsPairs = __is_same(T, Bfloat16) || kIsInt8<T>;

template <int Half> constexpr int every_other(int lane) { return 2 * lane + Half; }
template <int Half> constexpr int interleaved(int lane) { return lane % 2 * kLanes + (Half * kLanes + lane) / 2; }

template <class T> INLINE void to_pair_order(const float* head, float factor, int dim, Floats* to) {
  constexpr bool kSplit = kSplitsPairs<T>;
  for (int at = 0; at < dim; at += kPanelWidth, to += 2) {
    const Floats a = load(head + at, dim - at) * factor, b = load(head + at + kLanes, dim - at - kLanes) * factor;
    to[0] = kSplit ? shuffled<every_other<0>>(a, b) : a;
    to[1] = kSplit ? shuffled<every_other<1>>(a, b) : b;
  }
}

template <class T> INLINE void from_pair_order(const Floats* from, float factor, int dim, float* head) {
  constexpr bool kSplit = kSplitsPairs<T>;
  for (int at = 0; at < dim; at += kPanelWidth, from += 2) {
    const Floats a = from[0] * factor, b = from[1] * factor;
    store(head + at, kSplit ? shuffled<interleaved<0>>(a, b) : a, dim - at);
    store(head + at + kLanes, kSplit ? shuffled<interleaved<1>>(a, b) : b, dim - at - kLanes);
  }
}

}  // namespace
}  // namespace trunkline
