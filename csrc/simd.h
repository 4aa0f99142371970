// Vectors as wide as the instruction set that this file is being compiled for.
//
// Everything in the kernels' headers has internal linkage and uses no template of the standard library:
// otherwise the linker could hand one variant's copy of a function to another.
#pragma once

#include <cstring>

#include "api.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace trunkline {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Running sums may take three quarters of the registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kSumRegisters = 24;
#else
constexpr int kSumRegisters = 12;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }  // b, if either is NaN
#if defined(__AVX512F__)  // against a constant, the compiler would compare and blend
INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__)
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#endif
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class V> INLINE V read(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class V> INLINE void write(void* to, V value) { memcpy(to, &value, sizeof value); }

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7fffffff); }

// a * b + c, rounded once where the processor can. The compiler is told never to fuse them by itself.
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

INLINE Floats root(Floats x) {
  UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE void store(float* to, Floats x) { write(to, x); }

INLINE Bits widen(const void* halves) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(halves)));
#else
  return __builtin_convertvector(read<Halves>(halves), Bits);
#endif
}

INLINE Floats load(const Bfloat16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // One shuffle, where widening and shifting would be two.
  const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), spread));
#else
  return Floats(widen(from) << 16);
#endif
}

INLINE void store(Bfloat16* to, Floats x) {
  const Bits rounded = (Bits(x) + 0x7fff + ((Bits(x) >> 16) & 1)) >> 16;
  write(to, __builtin_convertvector(x == x ? rounded : Bits{} + 0x7fc0, Halves));
}

INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Bits half = widen(from), unsigned_part = (half & 0x7fff) << 13;
  const Bits finite = Bits(Floats(unsigned_part) * 0x1p112f);
  return Floats((unsigned_part >= 0x0f800000 ? unsigned_part | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

INLINE void store(Float16* to, Floats x) {
#if defined(__AVX512F__)
  write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Floats size = magnitude(x);
  const Bits normal = (Bits(size) - 0x38000000 + 0xfff + ((Bits(size) >> 13) & 1)) >> 13;
  const Bits subnormal = Bits(size + 0.5f) - 0x3f000000;  // the addition does the rounding
  const Bits special = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits half = size < 0x1p-14f ? subnormal : size < 65520.f ? normal : special;
  write(to, __builtin_convertvector(half | ((Bits(x) >> 16) & 0x8000), Halves));
#endif
}

INLINE Ints load_bytes(const int8_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  // By shuffles, since compilers convert so short a vector a lane at a time.
  typedef int8_t Bytes __attribute__((vector_size(16)));
  const Bytes b = Bytes(Ints{read<int32_t>(from)});
  const Shorts s =
      Shorts(Bytes{b[0], b[0], b[1], b[1], b[2], b[2], b[3], b[3], b[4], b[4], b[5], b[5], b[6], b[6], b[7], b[7]});
  return Ints(Shorts{s[0], s[0], s[1], s[1], s[2], s[2], s[3], s[3]}) >> 24;
#endif
}

template <class T> NOINLINE Floats load_part(const T* from, int count) {
  T padded[kLanes] = {};
  if (count > 0) memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T> NOINLINE void store_part(T* to, Floats x, int count) {
  T padded[kLanes];
  store(padded, x);
  if (count > 0) memcpy(to, padded, count * sizeof(T));
}

// The same for the `count` elements that are left, which may be fewer than a vector, or none.
template <class T> INLINE Floats load(const T* from, int count) {
  return __builtin_expect(count >= kLanes, 1) ? load(from) : load_part(from, count);
}

template <class T> INLINE void store(T* to, Floats x, int count) {
  return __builtin_expect(count >= kLanes, 1) ? store(to, x) : store_part(to, x, count);
}

template <class Lane, class V, class Combine> INLINE Lane reduce(V x, Combine combine) {
  typedef Lane Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  memcpy(parts, &x, sizeof x);
  UNROLL for (int part = 1; part < kLanes / 4; ++part) parts[0] = combine(parts[0], parts[part]);
  return combine(combine(parts[0][0], parts[0][2]), combine(parts[0][1], parts[0][3]));
}
INLINE float lane_sum(Floats x) { return reduce<float>(x, [](auto a, auto b) { return a + b; }); }
INLINE uint32_t lane_sum(Bits x) { return reduce<uint32_t>(x, [](auto a, auto b) { return a + b; }); }
INLINE float lane_max(Floats x) { return reduce<float>(x, [](auto a, auto b) { return max(a, b); }); }

INLINE float dot(const float* a, const float* b, int count) {
  Floats sums[4] = {};
  for (int first = 0; first < count; first += 4 * kLanes) {
    UNROLL for (int part = 0; part < 4; ++part) {
      const int at = first + part * kLanes;
      if (at < count) sums[part] = fma(load(a + at, count - at), load(b + at, count - at), sums[part]);
    }
  }
  return lane_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// A bit for each lane of a comparison's result.
INLINE uint32_t lane_bits(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return lane_sum(Bits(mask) & Bits{1, 2, 4, 8});
#endif
}
INLINE bool any(Ints mask) { return lane_bits(mask); }

INLINE bool all_finite(const float* x, int count) {
  Floats zeros{};  // or NaN
  for (int at = 0; at < count; at += kLanes) zeros += load(x + at, count - at) * 0;
  return lane_sum(zeros) == 0;
}

template <int Value> struct Constant {
  static constexpr int value = Value;
};

// Lane i of the result is lane `Source(i)` of the two vectors, end to end.
template <int (*Source)(int), int... Sources, class V> INLINE V shuffled(V a, V b) {
  if constexpr (sizeof...(Sources) < kLanes) {
    return shuffled<Source, Sources..., Source(sizeof...(Sources))>(a, b);
  } else {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Sources...);
#else
    return __builtin_shuffle(a, b, Ints{Sources...});
#endif
  }
}

// Each of these is one instruction. The first interleaves half of each four lanes, and the second trades runs of lanes.
template <int Side> constexpr int zipped(int lane) {
  return lane % 2 * kLanes + lane / 4 * 4 + 2 * Side + lane % 4 / 2;
}
template <int Run, int Side> constexpr int traded(int lane) {
  return (lane & Run ? kLanes : 0) + (lane & ~Run) + Side * Run;
}

// Rearranges a pair of vectors in the round of a transposition that pairs those `Distance` apart.
template <int Distance, class V> INLINE void exchange(V& a, V& b) {
  const V first = Distance < 4 ? shuffled<zipped<0>>(a, b) : shuffled<traded<Distance, 0>>(a, b);
  b = Distance < 4 ? shuffled<zipped<1>>(a, b) : shuffled<traded<Distance, 1>>(a, b);
  a = first;
}

template <int Distance = 2> INLINE void transpose(Bits (&square)[kLanes]) {
  UNROLL for (int row = 0; row < kLanes; ++row) {
    if (!(row & Distance)) exchange<Distance>(square[row], square[row + Distance]);
  }
  constexpr int kNext = Distance == 2 ? 1 : Distance == 1 ? 4 : 2 * Distance;
  if constexpr (kNext < kLanes) transpose<kNext>(square);
}

// Lane i of the result combines the lanes of vectors[i], each in the same order. It is a transposition that combines
// every pair that it has rearranged.
template <int Count = kLanes, class V, class Combine> INLINE V reduce_each(const V* vectors, Combine combine) {
  const auto join = [=](auto distance, V a, V b) INLINED {
    exchange<distance.value>(a, b);
    return combine(a, b);
  };
  if constexpr (Count == 4) {
    const Constant<1> zip;
    return join(zip, join(zip, vectors[0], vectors[2]), join(zip, vectors[1], vectors[3]));
  } else {
    constexpr int kHalf = Count / 2;
    return join(Constant<kHalf>{}, reduce_each<kHalf>(vectors, combine), reduce_each<kHalf>(vectors + kHalf, combine));
  }
}
template <class V> INLINE V lane_sums(const V* vectors) { return reduce_each(vectors, [](V a, V b) { return a + b; }); }
template <class V> INLINE V lane_maxes(const V* vectors) {
  return reduce_each(vectors, [](V a, V b) { return max(a, b); });
}

// Makes the compiler finish a value here. Otherwise it reorders some loops, and runs out of registers.
template <class Vector> INLINE void pin([[maybe_unused]] Vector& value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#endif
}

// Adding this leaves a small number's nearest integer in the low bits, in two's complement.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLog2E = 1.44269504f;

// The coefficients start with the constant.
template <class... Rest> INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest)) return fma(polynomial(x, rest...), x, splat(first));
  return splat(first);
}

// 2^x for x up to 127: exactly 1 at 0, and exactly 0 from -127 down. Off by 2e-7, or 1e-4 if Coarse.
template <bool Coarse = false> INLINE Floats exp2(Floats x) {
  x = max(splat(-127), x);
  const Floats shifted = x + (kRounder + 127);
  const Floats f = x - (shifted - (kRounder + 127));
  const Floats power =
      Coarse ? polynomial(f, 1, 0.693282928f, 0.242210969f, 0.0550089309f)
             : polynomial(f, 1, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151281f, 0.00132647272f);
  return power * Floats(Bits(shifted) << 23);
}

INLINE Floats times_sigmoid(Floats x, Floats gate) { return x / (1 + exp2(max(splat(-87), gate) * -kLog2E)); }
INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }
INLINE Floats gelu(Floats x) { return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x)); }  // tanh's form

// Calls `body` with a null pointer to the element type that `dtype` names.
template <class Body> INLINE auto with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::bfloat16) return body(static_cast<Bfloat16*>(nullptr));
  if (dtype == Dtype::float16) return body(static_cast<Float16*>(nullptr));
  return body(static_cast<float*>(nullptr));
}

// Calls `body` with `count`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Body> INLINE void with_count(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

}  // namespace
}  // namespace trunkline
