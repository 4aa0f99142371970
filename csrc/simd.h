// Vectors as wide as the instruction set that this file is being compiled for.
//
// Everything in the kernels' headers has internal linkage and uses no template of the standard library:
// otherwise the linker could hand one variant's copy of a function to another.
#pragma once

#include <cstring>

#include "api.h"

#if defined(__AVX2__)
#include <immintrin.h>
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
      if (at < count) sums[part] += load(a + at, count - at) * load(b + at, count - at);
    }
  }
  return lane_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
}

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return lane_sum(Bits(mask));
#endif
}

INLINE bool all_finite(const float* x, int count) {
  Floats zeros{};  // or NaN
  for (int at = 0; at < count; at += kLanes) zeros += load(x + at, count - at) * 0;
  return lane_sum(zeros) == 0;
}

// Lane i of the result is the sum of vectors[i].
INLINE Floats lane_sums(const Floats* vectors) {
#if defined(__AVX2__)
  __m256 eights[kLanes / 8];
  UNROLL for (int part = 0; part < kLanes / 8; ++part) {
    __m256 v[8];
    UNROLL for (int at = 0; at < 8; ++at) {
      const float* vector = reinterpret_cast<const float*>(vectors + 8 * part + at);
      v[at] = read<__m256>(vector);
      if constexpr (kLanes == 16) v[at] += read<__m256>(vector + 8);
    }
    const auto fold = [](__m256 a, __m256 b) { return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd); };
    const __m256 low = fold(fold(v[0], v[1]), fold(v[2], v[3])), high = fold(fold(v[4], v[5]), fold(v[6], v[7]));
    eights[part] = _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
  }
  return read<Floats>(eights);
#else
  return Floats{lane_sum(vectors[0]), lane_sum(vectors[1]), lane_sum(vectors[2]), lane_sum(vectors[3])};
#endif
}

// Adding this leaves a small number's nearest integer in the low bits, in two's complement.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 127: exactly 1 at 0, and exactly 0 from -127 down. Off by 2e-7, or 1e-4 if Coarse.
template <bool Coarse = false> INLINE Floats exp2(Floats x) {
  x = max(splat(-127), x);
  const Floats shifted = x + (kRounder + 127);
  const Floats f = x - (shifted - (kRounder + 127));
  const Floats slope =
      Coarse ? 0.693282928f + f * (0.242210969f + f * 0.0550089309f)
             : 0.693146978f + f * (0.240222421f + f * (0.0555073374f + f * (0.00967151281f + f * 0.00132647272f)));
  return (1 + f * slope) * Floats(Bits(shifted) << 23);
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

template <int Value> struct Constant {
  static constexpr int value = Value;
};

// Calls `body` with `count`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Body> INLINE void with_count(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

}  // namespace
}  // namespace trunkline
