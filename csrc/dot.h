// The multiply-add at the heart of matmul and attention, in three arithmetics.
//
// Each works on 32-bit units that hold kDepth elements along the axis being summed. One operand is
// broadcast a unit at a time, and the other is loaded as vectors of units.
#pragma once

#include "simd.h"

namespace trunkline {
namespace {

// float32 arithmetic on operands stored as T.
template <class T> struct FloatDot {
  using Stored = T;
  using Sum = Floats;
  static constexpr float kLowest = -__builtin_inff();
  static constexpr int kDepth = 1;
  static constexpr bool kScaled = false;
  static INLINE Bits encode(const Floats* parts) { return Bits(parts[0]); }
  static INLINE void decode(Bits units, Floats* parts) { parts[0] = Floats(units); }
  static INLINE Bits load_units(const T* from) { return Bits(load(from)); }
  static INLINE void store_units(T* to, Bits units) { store(to, Floats(units)); }
  static INLINE Sum add_products(Sum sum, Bits a, Bits b) { return sum + Floats(a) * Floats(b); }
  static INLINE Floats total(Sum sum) { return sum; }
};

struct PairDot {
  using Stored = uint32_t;
  static constexpr int kDepth = 2;
  static INLINE Bits load_units(const uint32_t* from) { return read<Bits>(from); }
  static INLINE void store_units(uint32_t* to, Bits units) { write(to, units); }
};

// The arithmetic for weights of type T, and for attention over rows of type T.
template <class T> struct Arithmetic {
  using Weights = FloatDot<T>;
  using Attention = FloatDot<float>;
};

#if defined(__AVX512BF16__)

struct Bfloat16Dot : PairDot {
  using Sum = Floats;
  static constexpr float kLowest = -__builtin_inff();
  static constexpr bool kScaled = false;
  static INLINE Bits encode(const Floats* parts) {
    return (Bits(parts[0]) + 0x8000) >> 16 | ((Bits(parts[1]) + 0x8000) & 0xffff0000);
  }
  static INLINE void decode(Bits units, Floats* parts) {
    parts[0] = Floats(units << 16);
    parts[1] = Floats(units & 0xffff0000);
  }
  static INLINE Sum add_products(Sum sum, Bits a, Bits b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
  static INLINE Floats total(Sum sum) { return sum; }
};

template <> struct Arithmetic<Bfloat16> {
  using Weights = Bfloat16Dot;
  using Attention = Bfloat16Dot;
};

#elif defined(__AVX2__)

// Without bfloat16 instructions, 16-bit integers are the way to two products a lane. Each operand is
// scaled by its Euclidean length, so that by Cauchy-Schwarz no sum can overflow. That leaves a typical
// element of a 1,024-long row some 11 bits and a sign, where bfloat16 has 8.
struct Int16Dot : PairDot {
  using Sum = Ints;
  static constexpr int32_t kLowest = INT32_MIN;
  static constexpr bool kScaled = true;
  static INLINE Bits encode(const Floats* parts) {
    return Bits(_mm256_blend_epi16(__m256i(parts[0] + kRounder), __m256i(Bits(parts[1] + kRounder) << 16), 0xaa));
  }
  static INLINE void decode(Bits units, Floats* parts) {
    parts[0] = total(Ints(units << 16) >> 16);
    parts[1] = total(Ints(units) >> 16);
  }
  static INLINE Sum add_products(Sum sum, Bits a, Bits b) {
    // As one statement, or the compiler hoists the products and runs out of registers.
    Ints products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
  }
  static INLINE Floats total(Sum sum) { return __builtin_convertvector(sum, Floats); }
};

template <> struct Arithmetic<Bfloat16> {
  using Weights = Int16Dot;
  using Attention = Int16Dot;
};

#endif

// Just under the square root of 2^31, with room for rounding in rows of up to 400,000 elements.
constexpr float kScaledLength = 46000;
constexpr float kTinyScale = 1e-30f;

template <class Dot> constexpr int vectors_for(int elements) { return ceil_div(elements, kLanes * Dot::kDepth); }

// Hands `put` each vector of units in a row, zero-padded.
template <class Dot, class T, class Put> INLINE void encode_scaled(const T* row, int count, float factor, Put put) {
  for (int vector = 0; vector < vectors_for<Dot>(count); ++vector) {
    Floats parts[Dot::kDepth];
    UNROLL for (int part = 0; part < Dot::kDepth; ++part) {
      const int at = (vector * Dot::kDepth + part) * kLanes;
      parts[part] = load(row + at, count - at) * factor;
    }
    put(vector, Dot::encode(parts));
  }
}

// The same, at the finest scale that is safe. Returns what one step of an element is worth.
template <class Dot, class T, class Put> INLINE float encode_row(const T* row, int count, Put put) {
  float scale = 1;
  if constexpr (Dot::kScaled) {
    Floats squares[2] = {}, largest{};
    for (int at = 0; at < count; at += 2 * kLanes) {
      const Floats a = load(row + at, count - at), b = load(row + at + kLanes, count - at - kLanes);
      squares[0] += a * a;
      squares[1] += b * b;
      largest = max(largest, max(magnitude(a), magnitude(b)));
    }
    const float length = __builtin_sqrtf(lane_sum(squares[0] + squares[1]));
    scale = max(lane_max(largest) * (1.f / 32766), length * (1 / kScaledLength)) + kTinyScale;
  }
  encode_scaled<Dot>(row, count, 1 / scale, put);
  return scale;
}

// A panel is the vector operand: for each unit along the sum, two vectors of columns.
// A tile is the broadcast operand: kTileRows rows, interleaved a vector at a time so that one pointer
// reaches them all.
constexpr int kPanelWidth = 2 * kLanes;

// A panel's units may be dealt in turn to several streams, which lie `gap` elements apart.
template <int Streams> struct Dealt {
  size_t gap = 0;
  INLINE size_t offset(int vector, int lane) const {
    return lane % Streams * gap + (size_t(vector) * kLanes + lane) / Streams * kPanelWidth;
  }
};

template <class Dot, class T, int Streams = 1>
INLINE float encode_column(const T* row, int count, typename Dot::Stored* column, Dealt<Streams> dealt = {}) {
  return encode_row<Dot>(row, count, [&](int vector, Bits units) {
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

template <class Dot, int Rows, int Vectors> struct Sums {
  typename Dot::Sum at[Rows][Vectors] = {};

  // One unit along the sum. The rows' units lie RowStride apart.
  template <int RowStride> INLINE void add(const uint32_t* units, const typename Dot::Stored* columns) {
    Bits loaded[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = Dot::load_units(columns + v * kLanes);
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Bits unit = broadcast(units + row * RowStride);
      UNROLL for (int v = 0; v < Vectors; ++v) at[row][v] = Dot::add_products(at[row][v], unit, loaded[v]);
    }
  }

  // Whatever follows works on the copy, which keeps its needs from spilling the inner loop's registers.
  INLINE void copy_to(typename Dot::Sum (*sums)[2]) const {
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = at[row][v];
    }
  }

  // A tile times a panel. `each_unit` is called with 0 to kLanes - 1 in turn, for prefetching.
  template <int Streams, class EachUnit>
  INLINE void multiply(const Bits* tile, const typename Dot::Stored* panel, int vectors, Dealt<Streams> dealt,
                       EachUnit each_unit) {
    NO_UNROLL for (const Bits* end = tile + vectors * kTileRows; tile < end; tile += kTileRows) {
      UNROLL for (int unit = 0; unit < kLanes; ++unit) {
        each_unit(unit);
        add<kLanes>(reinterpret_cast<const uint32_t*>(tile) + unit, panel + dealt.offset(0, unit));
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
