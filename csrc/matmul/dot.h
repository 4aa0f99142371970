// The multiply-add at the heart of matmul and attention, in each of its arithmetics.
//
// Each works on 32-bit units that hold kDepth elements along the axis being summed, kStep units at a time.
// One operand is broadcast a unit at a time from kRows rows, and the other is loaded as vectors of units.
#pragma once

#include "simd.h"

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
#include "matmul/winograd_step.h"
#define HAS_WINOGRAD_STEP
#endif

namespace trunkline {
namespace {

struct FloatSums {
  using Sum = Floats;
  static constexpr int kRows = kSumRegisters / 2;
  static constexpr int kStep = 1;
  static constexpr bool kScaled = false;
  static INLINE Floats total(Sum sum) { return sum; }
};

// float32 arithmetic on operands stored as T.
template <class T> struct FloatDot : FloatSums {
  using Stored = T;
  static constexpr int kDepth = 1;
  static INLINE Bits encode(const Floats* parts) { return Bits(parts[0]); }
  static INLINE void decode(Bits units, Floats* parts) { parts[0] = Floats(units); }
  static INLINE Bits load_units(const T* from) { return Bits(load(from)); }
  static INLINE void store_units(T* to, Bits units) { store(to, Floats(units)); }
  static INLINE Sum add_product(Sum sum, Bits a, Bits b) { return fma(Floats(a), Floats(b), sum); }
  static INLINE void add_products(Sum* sums, const Bits* a, const Bits (*b)[kStep]) {
    UNROLL for (int v = 0; v < 2; ++v) sums[v] = add_product(sums[v], a[0], b[v][0]);
  }
};

struct PairDot {
  using Stored = uint32_t;
  static constexpr int kDepth = 2;
  static INLINE Bits load_units(const uint32_t* from) { return read<Bits>(from); }
  static INLINE void store_units(uint32_t* to, Bits units) { write(to, units); }
};

// 16-bit integers. Each operand is scaled by its Euclidean length, so that by Cauchy-Schwarz no sum can
// overflow. That leaves a typical element of a 1,024-long row some 11 bits and a sign, where bfloat16 has 8.
// `pair_up` makes units of two vectors of floats whose low bits hold the integers.
struct Int16Pairs : PairDot {
  using Sum = Ints;
  static constexpr bool kScaled = true;
  static INLINE Floats total(Sum sum) { return __builtin_convertvector(sum, Floats); }
  static INLINE void decode(Bits units, Floats* parts) {
    parts[0] = total(Ints(units << 16) >> 16);
    parts[1] = total(Ints(units) >> 16);
  }
};

// The arithmetic for weights of type T, and for 8-bit weights in their place.
template <class T> struct Arithmetic {
  using Weights = FloatDot<T>;
  using Int8Weights = FloatDot<float>;
};

#if defined(__AVX512VNNI__)

struct Int16Dot : Int16Pairs {
  static constexpr int kRows = kSumRegisters / 2;
  static constexpr int kStep = 1;
  static INLINE Bits pair_up(Floats low, Floats high) { return (Bits(low) & 0xffff) | Bits(high) << 16; }
  static INLINE Bits pair_up_high_halves(Bits low, Bits high) { return low >> 16 | (high & 0xffff0000); }
  static INLINE Bits encode(const Floats* parts) { return pair_up(parts[0] + kRounder, parts[1] + kRounder); }
  static INLINE Bits excess(Bits, Bits = Bits{}) { return Bits{}; }
  static INLINE Shorts load_bytes(const void* from) { return Shorts(_mm512_cvtepi8_epi16(read<__m256i>(from))); }
  static INLINE Sum add_product(Sum sum, Bits a, Bits b) {
    return Sum(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
  }
  static INLINE void add_products(Sum* sums, const Bits* a, const Bits (*b)[kStep]) {
    UNROLL for (int v = 0; v < 2; ++v) sums[v] = add_product(sums[v], a[0], b[v][0]);
  }
};

#elif defined(__AVX2__)

// Without bfloat16 instructions, 16-bit integers are the way to two products a lane.
// The multipliers are the bottleneck, so Winograd's identity trades half of their work for additions:
//     a0 b0 + a1 b1  =  (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
// The last two terms, each operand's "excess", are summed once when it is encoded. Integers make it exact.
struct Int16Dot : Int16Pairs {
  static constexpr int kRows = 4;
  static constexpr int kStep = 2;
  static INLINE Bits pair_up(Floats low, Floats high) {
    return Bits(_mm256_blend_epi16(__m256i(low), __m256i(Bits(high) << 16), 0xaa));
  }
  static INLINE Bits pair_up_high_halves(Bits low, Bits high) {
    return Bits(_mm256_blend_epi16(__m256i(low >> 16), __m256i(high), 0xaa));
  }
  static INLINE Bits encode(const Floats* parts) { return pair_up(parts[0] + kRounder, parts[1] + kRounder); }
  static INLINE Shorts load_bytes(const void* from) { return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(from))); }
  static INLINE Bits excess(Bits first, Bits second) {
    return Bits(_mm256_madd_epi16(__m256i(first), __m256i(second)));
  }
  // Of a vector whose lanes are consecutive units.
  static INLINE Bits excess(Bits units) { return excess(units, Bits(_mm256_srli_epi64(__m256i(units), 32))); }

  // The plain way, for operands that are used too few times to repay summing their excess.
  static INLINE Sum add_product(Sum sum, Bits a, Bits b) {
    return sum + Sum(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  }

  static INLINE void add_products(Sum* sums, Bits* a, const Bits (*b)[kStep]) {
    // In assembly, or the compiler hoists the products and runs out of registers. The order is measured.
    Bits x, y;
    asm("vpaddw %[b01], %[a0], %[x]\n\tvpaddw %[b00], %[a1], %[y]\n\t"
        "vpaddw %[b11], %[a0], %[a0]\n\tvpaddw %[b10], %[a1], %[a1]\n\t"
        "vpmaddwd %[x], %[y], %[y]\n\tvpmaddwd %[a0], %[a1], %[a1]\n\t"
        "vpaddd %[y], %[s0], %[s0]\n\tvpaddd %[a1], %[s1], %[s1]"
        : [s0] "+x"(sums[0]), [s1] "+x"(sums[1]), [a0] "+&x"(a[0]), [a1] "+&x"(a[1]), [x] "=&x"(x), [y] "=&x"(y)
        : [b00] "x"(b[0][0]), [b01] "x"(b[0][1]), [b10] "x"(b[1][0]), [b11] "x"(b[1][1]));
  }
};

#endif

#if defined(__AVX512BF16__)

struct Bfloat16Dot : PairDot, FloatSums {
  static INLINE Bits encode(const Floats* parts) {
    return (Bits(parts[0]) + 0x8000) >> 16 | ((Bits(parts[1]) + 0x8000) & 0xffff0000);
  }
  static INLINE void decode(Bits units, Floats* parts) {
    parts[0] = Floats(units << 16);
    parts[1] = Floats(units & 0xffff0000);
  }
  static INLINE void add_products(Sum* sums, const Bits* a, const Bits (*b)[kStep]) {
    UNROLL for (int v = 0; v < 2; ++v) sums[v] = _mm512_dpbf16_ps(sums[v], __m512bh(a[0]), __m512bh(b[v][0]));
  }
};

template <> struct Arithmetic<Bfloat16> {
  using Weights = Bfloat16Dot;
  using Int8Weights = Int16Dot;  // bytes widen to integers in two instructions, and to bfloat16 in a dozen
};

#elif defined(__AVX2__)

template <> struct Arithmetic<Bfloat16> {
  using Weights = Int16Dot;
  using Int8Weights = Int16Dot;
};

#endif

// Just under the square root of 2^31, with room for rounding in rows of up to 400,000 elements.
constexpr float kScaledLength = 46000;
constexpr float kLargestElement = 16383;  // so that Winograd's identity can add two
constexpr float kLargestInStrassen = 8191;  // where Strassen's algorithm has added two already
constexpr float kTinyScale = 1e-30f;

template <class Dot> constexpr int vectors_for(int elements) { return ceil_div(elements, kLanes * Dot::kDepth); }

// Hands `put` each vector of units in a row times `factor`, zero-padded, and returns the row's excess.
template <class Dot, class T, class Put> INLINE uint32_t encode_scaled(const T* row, int count, float factor, Put put) {
  Bits excess{};
  for (int vector = 0; vector < vectors_for<Dot>(count); ++vector) {
    Floats parts[Dot::kDepth];
    UNROLL for (int part = 0; part < Dot::kDepth; ++part) {
      const int at = (vector * Dot::kDepth + part) * kLanes;
      parts[part] = load(row + at, count - at) * factor;
    }
    const Bits units = Dot::encode(parts);
    if constexpr (Dot::kScaled) excess += Dot::excess(units);
    put(vector, units);
  }
  return lane_sum(excess);
}

struct Encoding {
  float scale;  // what one step of an element is worth
  uint32_t excess;
};

// The finest scale at which a row is no longer than `length`, and has no element past `limit`.
INLINE float safe_scale(float largest, float squares, float length, float limit) {
  return max(largest * (1 / limit), __builtin_sqrtf(squares) * (1 / length)) + kTinyScale;
}

template <class T> INLINE float safe_scale(const T* row, int count, float length, float limit) {
  Floats squares[2] = {}, largest{};
  for (int at = 0; at < count; at += 2 * kLanes) {
    const Floats a = load(row + at, count - at), b = load(row + at + kLanes, count - at - kLanes);
    squares[0] = fma(a, a, squares[0]);
    squares[1] = fma(b, b, squares[1]);
    largest = max(largest, max(magnitude(a), magnitude(b)));
  }
  return safe_scale(lane_max(largest), lane_sum(squares[0] + squares[1]), length, limit);
}

template <class Dot, class T, class Put> INLINE Encoding encode_row(const T* row, int count, float limit, Put put) {
  const float scale = Dot::kScaled ? safe_scale(row, count, kScaledLength, limit) : 1;
  return {scale, encode_scaled<Dot>(row, count, 1 / scale, put)};
}

// A panel is the vector operand: for each unit along the sum, two vectors of columns.
// A tile is the broadcast operand: Dot::kRows rows, interleaved a vector at a time so that one pointer
// reaches them all.
constexpr int kPanelWidth = 2 * kLanes;

// A panel's units may be dealt in turn to several streams, which lie `gap` elements apart.
template <int Count> struct Dealt {
  size_t gap = 0;
  INLINE size_t offset(int vector, int lane) const {
    return lane % Count * gap + (size_t(vector) * kLanes + lane) / Count * kPanelWidth;
  }
};

template <class Dot, class T, int Count = 1>
INLINE Encoding encode_column(const T* row, int count, float limit, typename Dot::Stored* column,
                              Dealt<Count> dealt = {}) {
  return encode_row<Dot>(row, count, limit, [&](int vector, Bits units) {
    typename Dot::Stored stored[kLanes];
    Dot::store_units(stored, units);
    UNROLL for (int lane = 0; lane < kLanes; ++lane) column[dealt.offset(vector, lane)] = stored[lane];
  });
}

INLINE Bits broadcast(const uint32_t* unit) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  Bits units;  // the integer form, which the compiler would choose, takes an arithmetic port on Zen
  asm("vbroadcastss %1, %0" : "=x"(units) : "m"(*unit));
  return units;
#else
  return Bits{} + *unit;
#endif
}

// A tile's running sums: two vectors of columns for each row.
template <class Dot, int Rows> struct Sums {
  typename Dot::Sum at[Rows][2] = {};

  // How to load a panel's vector `v`, where it is stored as the arithmetic takes it.
  struct AsStored {
    INLINE Bits operator()(const typename Dot::Stored* units, int v) const {
      return Dot::load_units(units + v * kLanes);
    }
  };

  // One step along the sum. The rows' units lie a vector apart, and `columns(step)` is where the panel's do.
  template <class Columns, class Load = AsStored>
  INLINE void add(const uint32_t* units, Columns columns, Load load_vector = {}) {
#if defined(HAS_WINOGRAD_STEP)
    if constexpr (Dot::kStep == 2 && Rows == 4 && __is_same(Load, AsStored)) {
      const auto vectors = [=](int step) { return reinterpret_cast<const Bits*>(columns(step)); };
      return add_winograd_step(at, units, vectors(0), vectors(1));
    }
#endif
    Bits loaded[2][Dot::kStep];
    UNROLL for (int step = 0; step < Dot::kStep; ++step) {
      UNROLL for (int v = 0; v < 2; ++v) loaded[v][step] = load_vector(columns(step), v);
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      Bits spread[Dot::kStep];
      UNROLL for (int step = 0; step < Dot::kStep; ++step) spread[step] = broadcast(units + row * kLanes + step);
      Dot::add_products(at[row], spread, loaded);
    }
  }

  // Whatever follows works on the copy, which keeps its needs from spilling the inner loop's registers.
  INLINE void copy_to(typename Dot::Sum (*sums)[2]) const {
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < 2; ++v) sums[row][v] = at[row][v];
    }
  }

  // A tile times a panel. `each_unit` is called with 0 to kLanes - 1 in turn, for prefetching.
  template <class Stored, int Count, class EachUnit, class Load = AsStored>
  INLINE void multiply(const Bits* tile, const Stored* panel, int vectors, Dealt<Count> dealt, EachUnit each_unit,
                       Load load_vector = {}) {
    NO_UNROLL for (const Bits* end = tile + vectors * Dot::kRows; tile < end; tile += Dot::kRows) {
      UNROLL for (int unit = 0; unit < kLanes; unit += Dot::kStep) {
        UNROLL for (int step = 0; step < Dot::kStep; ++step) each_unit(unit + step);
        const auto columns = [=](int step) { return panel + dealt.offset(0, unit + step); };
        add(reinterpret_cast<const uint32_t*>(tile) + unit, columns, load_vector);
      }
      panel += dealt.offset(1, 0);
    }
  }

  INLINE void multiply(const Bits* tile, const typename Dot::Stored* panel, int vectors) {
    multiply(tile, panel, vectors, Dealt<1>{}, [](int) {});
  }
};

}  // namespace
}  // namespace trunkline
