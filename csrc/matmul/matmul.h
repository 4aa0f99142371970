// Matmul on packed weights, for any number of rows, which may be grouped by expert.
#pragma once

#include "matmul/strassen.h"
#include "matmul/tiling.h"

namespace trunkline {
namespace {

// A band of input rows stays in the L2 cache while the panels stream past it.
constexpr int kBandBytes = 192 << 10;
constexpr int kLeastBandTiles = 12;
constexpr int kPrefetchBytes = 512;  // in each stream
// Up to this many tiles widen 8-bit weights as they load them. More share a copy.
constexpr int kMostWideningTiles = 2;

// What a tile prefetches, in each stream.
struct Ahead {
  const char* line;
  size_t gap, pace;
};

template <class Dot, int Rows, class Storage>
NOINLINE void multiply_tile(const Bits* tile, const Panel<Storage> panel, Ahead ahead, typename Dot::Sum (*result)[2]) {
  constexpr int kUnitBytes = kPanelWidth * sizeof(typename Storage::Stored);
  const auto prefetch = [&](int unit) {
    const char* const line = ahead.line + unit % kStreams * ahead.gap;
    UNROLL for (int at = 0; at < kUnitBytes; at += 64) __builtin_prefetch(line + at, 0, Rows == 1 ? 3 : 2);
    if (unit % kStreams == kStreams - 1) ahead.line += ahead.pace;
  };
  Sums<Dot, Rows> sums;
  if constexpr (__is_same(Dot, Storage)) {
    sums.multiply(tile, panel.units, panel.vectors, panel.dealt, prefetch);
  } else {
    for_each_group(panel, [&](int first, int vectors, auto load_units) {
      const auto* const units = panel.units + panel.dealt.offset(first, 0);
      sums.multiply(tile + first * Dot::kRows, units, vectors, panel.dealt, prefetch, load_units);
    });
  }
  sums.copy_to(result);
}

template <class Dot, class Storage> class Product {
  using Weights = Panels<Dot, Storage>;
  using Sum = typename Dot::Sum;
  static constexpr int kTileRows = Dot::kRows;

 public:
  // `shape` is any of the job's weights, and `limit` the largest integer that an activation may become.
  Product(const Matmul& job, const Weights& shape, float limit)
      : job_(job),
        shape_(shape),
        limit_(limit),
        tiling_(job, kTileRows, band_tiles(shape), [&](Arena& arena, size_t tiles) {
          encoded_ = arena.take<Bits>(tiles * shape.vectors * kTileRows);
          encodings_ = arena.take<EncodedRow>(tiles * kTileRows);
          outliers_ = arena.take<Outlier>(tiles * kTileRows * most_outliers_);
        }) {}

  void compute() const {
    parallel_for(tiling_.tile_count, [&](int index) { encode_tile(index); });
    const FirstRead& next = shape_.matrix.next;
    const auto multiply = [&](int task) { multiply_panel(tiling_.bands[task / shape_.count], task % shape_.count); };
    parallel_for(tiling_.band_count * shape_.count, multiply, tiling_.band_count == 1 ? next.weights : Streams{});
    for (size_t at = 0; at < next.channel_bytes; at += 64) __builtin_prefetch(next.channel_scales + at, 0, 2);
  }

 private:
  static int band_tiles(const Weights& shape) {
    return max(kBandBytes / (shape.vectors * kTileRows * int(sizeof(Bits))), kLeastBandTiles);
  }

  Bits* tile(int index) const { return encoded_ + size_t(index) * shape_.vectors * kTileRows; }

  void encode_tile(int index) const {
    const Weights weights{*tiling_.matrices[index]};
    Floats* const evened = reinterpret_cast<Floats*>(scratch(weights.channel_bytes()));
    for (int row = tiling_.first_rows[index]; row < tiling_.first_rows[index + 1]; ++row) {
      Bits* const place = tile(index) + row - tiling_.first_rows[index];
      const auto put = [=](int vector, Bits units) { place[vector * kTileRows] = units; };
      const RowSpace space{evened, outliers_ + size_t(row) * most_outliers_};
      encodings_[row] = encode_input(job_, row, weights, limit_, space, put);
    }
  }

  void multiply_panel(Band band, int panel) const {
    const Weights weights{*band.matrix};
    __builtin_prefetch(weights.scales(panel));
    __builtin_prefetch(weights.excesses(panel));
    if constexpr (Weights::kInt8) {
      if (weights.matrix.centered) __builtin_prefetch(weights.means(panel));
      if (band.tiles() > kMostWideningTiles) {
        return multiply_tiles(band, weights, panel, widened(weights[panel]));
      }
    }
    multiply_tiles(band, weights, panel, weights[panel]);
  }

  // Each tile prefetches its share of the next panel, so that memory is read at an even pace.
  template <class Operand>
  INLINE void multiply_tiles(Band band, const Weights& weights, int panel, const Operand& operand) const {
    constexpr int kStoredBytes = sizeof(typename Weights::Stored);
    const int tiles = band.tiles();
    const size_t panel_bytes = weights.panel_bytes();
    Ahead ahead{reinterpret_cast<const char*>(weights.units(panel)) + (tiles > 1 ? panel_bytes : kPrefetchBytes),
                weights.dealt.gap * kStoredBytes, size_t(ceil_div(kPanelWidth * kStoredBytes, tiles))};
    for (int index = band.first_tile; index < band.end_tile; ++index, ahead.line += panel_bytes / tiles) {
      const int first = tiling_.first_rows[index], count = tiling_.rows(index);
      for (int row = first; row < first + count; ++row) __builtin_prefetch(weights.output(job_, row, panel), 1);
      Sum sums[kTileRows][2];
      with_count<kTileRows>(
          count, [&](auto rows) { multiply_tile<Dot, decltype(rows)::value>(tile(index), operand, ahead, sums); });
      store_tile(weights, panel, first, count, sums);
    }
  }

  INLINE void store_tile(const Weights& weights, int panel, int first, int count, const Sum (*sums)[2]) const {
    if constexpr (Weights::kEvened) {
      const uint32_t* const excesses = weights.excesses(panel);
      const EncodedRow* const rows = encodings_;
      emit_scaled(job_, weights, panel, rows, first, count, [=](int row, int v) {
        return Sum(Bits(sums[row][v]) - read<Bits>(excesses + v * kLanes) - rows[first + row].excess);
      });
    } else {
      weights.emit(job_, panel, first, count, [=](int row, Floats* results) {
        UNROLL for (int v = 0; v < 2; ++v) results[v] = sums[row][v];
      });
    }
  }

  const Matmul& job_;
  const Weights& shape_;
  const float limit_;
  const int most_outliers_ = Dot::kScaled ? RowSpace::most_outliers(shape_.matrix.inputs) : 0;  // in a row
  Bits* encoded_;
  EncodedRow* encodings_;
  Outlier* outliers_;
  const Tiling tiling_;
};

template <class Dot, class Storage> void multiply(const Matmul& job, const Panels<Dot, Storage>& shape) {
  float limit = kLargestElement;
  // It needs exact arithmetic, and a bit of range that 8-bit weights use for their multipliers.
  if constexpr (Dot::kScaled && __is_same(Dot, Storage)) {
    if (StrassenProduct<Dot>::fits(job, shape)) {
      if (job.groups[0].rows >= StrassenProduct<Dot>::kLeastRows) return StrassenProduct(job, shape).compute();
      limit = kLargestInStrassen;  // a row is rounded alike in any batch
    }
  }
  Product(job, shape, limit).compute();
}

}  // namespace
}  // namespace trunkline
