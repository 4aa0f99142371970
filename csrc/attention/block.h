// One block of a head's keys and values, as the kernels read it.
#pragma once

#include "attention/order.h"
#include "attention/prefetch.h"
#include "attention/rows.h"
#include "threads.h"

namespace trunkline {
namespace {

constexpr int kKeyPanels = kBlockKeys / kPanelWidth;

// Consecutive keys, vectors or queries.
struct Range {
  int first, end;

  int size() const { return end - first; }
};

// A block's keys, or its values. Each row is a whole number of pairs of vectors long.
template <class T> struct BlockRows {
  const T* base;
  const int64_t* offsets;  // in bytes
  const Floats* rounders;  // for each channel of bfloat16: adding it leaves an element's integer in the low bits
  int vectors;

  INLINE const T* operator[](int key) const { return row(key, 0); }
  // The row of key `first + later`. Given as two terms, a constant `later` costs no arithmetic.
  INLINE const T* row(int first, int later) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(base) + (offsets + first)[later]);
  }
  INLINE BlockRows from(int element) const { return {base + element, offsets, rounders, vectors}; }
};

template <class T> class KvBlock {
 public:
  BlockRows<T> keys, values;
  Range present;  // the keys that the task has. The others repeat one of those, and no query sees them.
  float *key_scales, *value_scales;  // for int8: of each key's codes, and each value's

  KvBlock(const Pool& pool, int head)
      : dim_(pool.dim),
        pool_keys_(reinterpret_cast<const T*>(pool.keys) + head * pool.slots * row_elements<T>(dim_)),
        pool_values_(reinterpret_cast<const T*>(pool.values) + head * pool.slots * row_elements<T>(dim_)) {
    keys = {pool_keys_, offsets_, nullptr, head_vectors(dim_)};
    values = {pool_values_, offsets_, nullptr, head_vectors(dim_)};
  }

  void lay_out(Arena& arena) {
    padded_ = arena.take<T>(dim_ < width_ ? 2 * kBlockKeys * width_ : 0);
    if constexpr (kIsInt8<T>) key_scales = arena.take<float>(kBlockKeys), value_scales = arena.take<float>(kBlockKeys);
  }

  void open(const int32_t* slots, Range given, Prefetcher& ahead) {
    present = given;
    const uint32_t row_bytes = row_elements<T>(dim_) * sizeof(T);
    int64_t* const __restrict offsets = offsets_ + given.first;
    for (int at = 0; at < given.size(); ++at) offsets[at] = uint64_t{uint32_t(slots[at])} * row_bytes;
    if constexpr (kIsInt8<T>) gather_scales(ahead);
    if (dim_ < width_) pad_rows();
    for (int key = given.first / kPanelWidth * kPanelWidth; key < given.first; ++key) offsets_[key] = offsets[0];
    for (int key = given.end; key % kPanelWidth; ++key) offsets_[key] = offsets[0];
  }

 private:
  NOINLINE void gather_scales(Prefetcher& prefetcher) {
    float *const __restrict of_keys = key_scales, *const __restrict of_values = value_scales;
    if (present.size() < kBlockKeys) {
      for (int key = 0; key < kBlockKeys; ++key) of_keys[key] = of_values[key] = 0;
    }
    const T *const after_keys = pool_keys_ + dim_, *const after_values = pool_values_ + dim_;
    Prefetcher ahead = prefetcher;
    for (int key = present.first, end = present.end; key < end; ++key) {
      if (key % 4 == 0) ahead.advance();
      const int64_t offset = offsets_[key];
      of_keys[key] = read<float>(after_keys + offset), of_values[key] = read<float>(after_values + offset);
    }
    prefetcher.continue_from(ahead);
  }

  NOINLINE void pad_rows() {
    T *const padded_keys = padded_, *const padded_values = padded_ + kBlockKeys * width_;
    for (int key = present.first; key < present.end; ++key) {
      pad(pool_keys_ + offsets_[key] / sizeof(T), padded_keys + key * width_);
      pad(pool_values_ + offsets_[key] / sizeof(T), padded_values + key * width_);
      offsets_[key] = key * width_ * sizeof(T);
    }
    keys.base = padded_keys, values.base = padded_values;
  }

  INLINE void pad(const T* row, T* to) const {
    memset(to + width_ - kPanelWidth, 0, kPanelWidth * sizeof(T));
    memcpy(to, row, dim_ * sizeof(T));
  }

  const int dim_, width_ = head_vectors(dim_) * kLanes;
  const T *const pool_keys_, *const pool_values_;
  T* padded_;
  int64_t offsets_[kBlockKeys];
};

// Whether elements have to be rounded to integers. Codes are integers already.
template <class Dot, class T> constexpr bool kRounds = Dot::kScaled && !kIsInt8<T>;

// A vector of a key's integers. Each unit holds two elements that are neighbours in memory.
template <class Dot, class T> INLINE Bits key_units(const T* pair, const Floats* rounders) {
  Bits pairs = read<Bits>(pair);
  pin(pairs);  // or it would be loaded once for each half
  return Dot::pair_up(half_of(pairs, 0) + rounders[0], half_of(pairs, 1) + rounders[1]);
}

template <class Dot> INLINE Bits key_units(const int8_t* pair, const Floats*) { return Bits(load_codes(pair)); }

// A vector of weights is narrowed from two vectors of scores, four lanes of each in turn. Each of its units is for
// two keys, and this is the first of them.
constexpr int first_key_of(int unit) { return unit % 4 / 2 * kLanes + unit / 4 * 4 + unit % 2 * 2; }

// What one unit of a vector of weights multiplies, for the pair of vectors at which `values` starts.
template <class Dot, class T>
INLINE void value_units(const BlockRows<T>& values, int first_key, int unit, const Floats* rounders, Bits* units) {
  if constexpr (kRounds<Dot, T>) {
    Floats rounded[2][2];
    UNROLL for (int key = 1; key >= 0; --key) {
      Bits pairs = read<Bits>(values.row(first_key, first_key_of(unit) + key));
      pin(pairs);
      UNROLL for (int half = 0; half < 2; ++half) pin(rounded[key][half] = half_of(pairs, half) + rounders[half]);
    }
    UNROLL for (int half = 0; half < 2; ++half) pin(units[half] = Dot::pair_up(rounded[0][half], rounded[1][half]));
  } else if constexpr (Dot::kScaled) {
    const Bits first = Bits(load_codes(values.row(first_key, first_key_of(unit))));
    const Bits second = Bits(load_codes(values.row(first_key, first_key_of(unit) + 1)));
    pin(units[0] = Dot::pair_up(Floats(first), Floats(second)));
    pin(units[1] = Dot::pair_up_high_halves(first, second));
  } else {
    UNROLL for (int half = 0; half < 2; ++half) units[half] = Bits(load_half(values.row(first_key, unit), half));
  }
}

}  // namespace
}  // namespace trunkline
