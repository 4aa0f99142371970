// A block of keys and values, repacked as the broadcast operands of attention's two products.
//
// As integers, keys are divided by a scale for each channel, which queries are then multiplied by. The scales come
// from the keys alone, so no query affects another.
#pragma once

#include "attention/view.h"
#include "matmul/dot.h"
#include "threads.h"

namespace trunkline {
namespace {

template <class T, int Dim> class PackedBlock {
  using Dot = typename Arithmetic<T>::Attention;
  static constexpr int kTileRows = Dot::kRows;

 public:
  static constexpr int kKeys = 144;

  Bits* keys;  // in tiles
  float* channel_scales;
  bool rescaled = false;  // whether this block changed those
  float key_scale = 1;
  uint32_t key_excesses[kKeys];
  uint32_t* values;  // [unit, padded dim]
  float* value_scales;
  uint32_t* value_excesses;
  bool uneven_values = false;  // whether a few values would leave the others too few bits

  explicit PackedBlock(const TaskView<T, Dim>& view) : view_(view) {}

  INLINE int dim_vectors() const { return vectors_for<Dot>(view_.dim()); }
  INLINE int padded_dim() const { return round_up(view_.dim(), kWidth * kLanes); }

  void lay_out(Arena& arena) {
    keys = arena.take<Bits>(kKeys * dim_vectors());
    channel_scales = arena.take<float>(padded_dim());
    channel_factors_ = arena.take<float>(padded_dim());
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
    pack_keys(key_rows, padded, first == 0);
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

  // New channel scales mean packing the queries again, so the old ones serve until they cost this much range.
  static constexpr float kMostDrift = 16;
  // How many times its geometric mean a channel of values may be long. Gaussian values come to 23.
  static constexpr float kMostValueLength = 512;

  INLINE Floats part_of(const T* row, int at) const { return load(row + at, Dim ? kLanes : view_.dim() - at); }

  // One scale serves the whole block, which keeps it out of the work on each score.
  INLINE void scale_keys(const T* const* rows, int count, bool is_first) {
    const int dim = view_.dim();
    float* const largest = channel_factors_;
    for (int start = 0; start < dim; start += kWidth * kLanes) {
      Ints most[kWidth] = {};  // as integers, among which NaN is the largest
      for (int key = 0; key < count; ++key) {
        UNROLL for (int v = 0; v < kWidth; ++v) {
          most[v] = max(most[v], Ints(magnitude(part_of(rows[key], start + v * kLanes))));
        }
      }
      UNROLL for (int v = 0; v < kWidth; ++v) store(largest + start + v * kLanes, Floats(most[v]) + kTinyScale);
    }
    rescaled = is_first || !fit_keys(largest);
    if (rescaled) {
      memcpy(channel_scales, largest, padded_dim() * sizeof(float));
      fit_keys(largest);
    }
    for (int at = 0; at < padded_dim(); at += kLanes) {
      store(channel_factors_ + at, 1 / key_scale / load(channel_scales + at));
    }
  }

  // Sets the block's scale from each channel's largest magnitude, and says whether the channels are even enough.
  INLINE bool fit_keys(const float* largest) {
    Floats most{}, most_inverse{}, squares{};
    for (int at = 0; at < view_.dim(); at += kLanes) {
      const Ints used = lane_numbers() < view_.dim() - at;
      const Floats size = used ? load(largest + at) / load(channel_scales + at) : Floats{};
      most = max(most, size);
      most_inverse = max(most_inverse, used ? 1 / size : Floats{});
      squares += size * size;
    }
    key_scale = safe_scale(lane_max(most), lane_sum(squares), kScaledLength, kLargestElement);
    return lane_max(most) * lane_max(most_inverse) <= kMostDrift && __builtin_isfinite(key_scale);
  }

  NOINLINE void pack_keys(const T* const* rows, int count, bool is_first) {
    if constexpr (Dot::kScaled) scale_keys(rows, count, is_first);
    const auto factor = [factors = channel_factors_](int at) { return Dot::kScaled ? load(factors + at) : splat(1); };
    Bits* tile = keys;
    for (int key = 0; key < count; key += kTileRows, tile += kTileRows * dim_vectors()) {
      for (int row = 0; row < kTileRows; ++row) {
        const auto put = [=](int vector, Bits units) { tile[vector * kTileRows + row] = units; };
        key_excesses[key + row] = encode_by<Dot>(rows[key + row], view_.dim(), factor, put);
      }
    }
  }

  // Here the sum runs over keys, so a unit holds one dimension of kDepth keys, and each dimension has a scale.
  NOINLINE void pack_values(const T* const* rows, int padded) {
    const int dim = view_.dim();
    uint32_t* const units = values;
    uneven_values = false;
    for (int start = 0; start < dim; start += kWidth * kLanes) {
      const auto value = [=](int key, int v) { return part_of(rows[key], start + v * kLanes); };
      Floats squares[kWidth] = {}, inverse[kWidth];
      Bits logs[kWidth] = {};  // a float's bits are nearly its logarithm
      for (int key = 0; Dot::kScaled && key < padded; ++key) {
        UNROLL for (int v = 0; v < kWidth; ++v) {
          const Floats square = value(key, v) * value(key, v);
          squares[v] += square;
          logs[v] += Bits(square) >> 8;
        }
      }
      for (int v = 0; Dot::kScaled && v < kWidth; ++v) {
        const Floats mean_log = __builtin_convertvector(Ints(logs[v]), Floats) * (256.f / padded);
        const Floats typical_square = Floats(__builtin_convertvector(mean_log, Ints));
        uneven_values |= any(squares[v] > typical_square * (kMostValueLength * kMostValueLength));
      }
      UNROLL for (int v = 0; v < kWidth; ++v) {
        const Floats scale = Dot::kScaled ? root(squares[v]) / kLargestElement + kTinyScale : splat(1);
        store(value_scales + start + v * kLanes, scale);
        inverse[v] = 1 / scale;
      }
      for (int key = 0; key < padded; key += Dot::kDepth) {
        UNROLL for (int v = 0; v < kWidth; ++v) {
          Floats parts[Dot::kDepth];
          UNROLL for (int at = 0; at < Dot::kDepth; ++at) parts[at] = value(key + at, v) * inverse[v];
          write(units + key / Dot::kDepth * padded_dim() + start + v * kLanes, Dot::encode(parts));
        }
      }
    }
    excess_keys_ = 0;
  }

  const TaskView<T, Dim> view_;
  float* channel_factors_;  // that make integers of this block's keys
  int excess_keys_ = 0;     // that `value_excesses` covers
};

}  // namespace
}  // namespace trunkline
