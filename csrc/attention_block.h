// A block of keys and values, repacked as the broadcast operands of attention's two products.
#pragma once

#include "attention_view.h"
#include "dot.h"
#include "threads.h"

namespace trunkline {
namespace {

template <class T, int Dim> class PackedBlock {
  using Dot = typename Arithmetic<T>::Attention;
  static constexpr int kTileRows = Dot::kRows;

 public:
  static constexpr int kKeys = 144;

  Bits* keys;  // in tiles
  float key_scale = 1;
  uint32_t key_excesses[kKeys];
  uint32_t* values;  // [unit, padded dim]
  float* value_scales;
  uint32_t* value_excesses;

  explicit PackedBlock(const TaskView<T, Dim>& view) : view_(view) {}

  INLINE int dim_vectors() const { return vectors_for<Dot>(view_.dim()); }
  INLINE int padded_dim() const { return round_up(view_.dim(), kWidth * kLanes); }

  void lay_out(Arena& arena) {
    keys = arena.take<Bits>(kKeys * dim_vectors());
    values = arena.take<uint32_t>(kKeys / Dot::kDepth * padded_dim());
    value_scales = arena.take<float>(padded_dim());
    value_excesses = arena.take<uint32_t>(padded_dim());
  }

  // Whole tiles are multiplied, so the last row is repeated to fill one. Its copies are masked.
  void pack(int first, int count) {
    const int padded = round_up(count, kTileRows);
    const T *key_rows[kKeys], *value_rows[kKeys];
    for (int at = 0; at < padded; ++at) {
      key_rows[at] = view_.key(first + min(at, count - 1));
      value_rows[at] = view_.value(first + min(at, count - 1));
    }
    pack_keys(key_rows, padded);
    pack_values(value_rows, padded);
  }

  // The excess must cover exactly the keys that are multiplied: near the diagonal, fewer than the block.
  INLINE void sum_value_excesses(int count) {
    if constexpr (Dot::kScaled) {
      if (count == excess_keys_) return;
      excess_keys_ = count;
      for (int at = 0; at < view_.dim(); at += kLanes) {
        const uint32_t* units = values + at;
        Bits excess{};
        for (int key = 0; key < count; key += 2 * Dot::kDepth, units += 2 * padded_dim()) {
          excess += Dot::excess(read<Bits>(units), read<Bits>(units + padded_dim()));
        }
        write(value_excesses + at, excess);
      }
    }
  }

 private:
  static constexpr int kWidth = 4;  // vectors of values packed at once

  // One scale serves the whole block, which keeps it out of the work on each score.
  INLINE float longest_key(const T* const* rows, int count) const {
    const int dim = view_.dim();
    Floats most{}, all{};
    for (int key = 0; key < count; key += kTileRows) {
      Floats squares[kTileRows] = {};
      for (int at = 0; at < dim; at += kLanes) {
        UNROLL for (int row = 0; row < kTileRows; ++row) {
          const Floats x = load(rows[key + row] + at, dim - at);
          squares[row] += x * x;
        }
      }
      UNROLL for (int row = 0; row < kTileRows; ++row) most = max(most, squares[row]), all += squares[row];
    }
    return __builtin_sqrtf(min(lane_sum(most), lane_sum(all)));  // both are bounds, and the second keeps a NaN
  }

  NOINLINE void pack_keys(const T* const* rows, int count) {
    if constexpr (Dot::kScaled) key_scale = longest_key(rows, count) / kLargestElement + kTinyScale;
    const float inverse = Dot::kScaled ? 1 / key_scale : 1;
    Bits* tile = keys;
    for (int key = 0; key < count; key += kTileRows, tile += kTileRows * dim_vectors()) {
      for (int row = 0; row < kTileRows; ++row) {
        const auto put = [=](int vector, Bits units) { tile[vector * kTileRows + row] = units; };
        key_excesses[key + row] = encode_scaled<Dot>(rows[key + row], view_.dim(), inverse, put);
      }
    }
  }

  // Here the sum runs over keys, so a unit holds one dimension of kDepth keys, and each dimension has a scale.
  NOINLINE void pack_values(const T* const* rows, int padded) {
    const int dim = view_.dim();
    uint32_t* const units = values;
    for (int start = 0; start < dim; start += kWidth * kLanes) {
      const auto part_of = [=](int key, int v) {
        const int at = start + v * kLanes;
        return load(rows[key] + at, Dim ? kLanes : dim - at);
      };
      Floats squares[kWidth] = {}, inverse[kWidth];
      for (int key = 0; Dot::kScaled && key < padded; ++key) {
        UNROLL for (int v = 0; v < kWidth; ++v) squares[v] += part_of(key, v) * part_of(key, v);
      }
      UNROLL for (int v = 0; v < kWidth; ++v) {
        const Floats scale = Dot::kScaled ? root(squares[v]) / kLargestElement + kTinyScale : splat(1);
        store(value_scales + start + v * kLanes, scale);
        inverse[v] = 1 / scale;
      }
      for (int key = 0; key < padded; key += Dot::kDepth) {
        UNROLL for (int v = 0; v < kWidth; ++v) {
          Floats parts[Dot::kDepth];
          UNROLL for (int at = 0; at < Dot::kDepth; ++at) parts[at] = part_of(key + at, v) * inverse[v];
          write(units + key / Dot::kDepth * padded_dim() + start + v * kLanes, Dot::encode(parts));
        }
      }
    }
    excess_keys_ = 0;
  }

  const TaskView<T, Dim> view_;
  int excess_keys_ = 0;  // that `value_excesses` covers
};

}  // namespace
}  // namespace trunkline
