// Matmul on GGUF weights, for any number of rows, which may be grouped by expert.
//
// A few rows multiply the blocks as they are stored. More rows share a copy of them, unpacked to bytes a slice at a
// time so that it stays in the L1 cache. The arithmetic is the same either way.
#pragma once

#include "matmul/blocks/panels.h"
#include "matmul/tiling.h"

namespace trunkline {
namespace {

constexpr int kBandRows = 132;
constexpr int kSliceInputs = 8192 / kLanes;  // 20 kB when unpacked
constexpr int kMostStoredTiles = 2;
constexpr int kMostBurstLines = 16;  // of prefetches at once; more would stall the core

// `Kernels` is GroupKernels or PairKernels. It divides a block into kParts, and has a row's `Inputs` and a panel's
// `Unpacked` weights for each. Its tiles have up to kRows rows, or kStoredRows if they read blocks as they are stored.
template <class Kernels> class BlockProduct {
  using Type = typename Kernels::Type;
  using Inputs = typename Kernels::Inputs;
  using Totals = Floats (*)[2];  // of each row of a band

 public:
  explicit BlockProduct(const Matmul& job)
      : job_(job),
        shape_{*job.groups[0].matrix},
        tiling_(job, tile_rows(job), kBandRows / Kernels::kRows, [&](Arena& arena, size_t tiles) {
          inputs_ = arena.take<Inputs>(tiles * Kernels::kRows * shape_.blocks * Kernels::kParts);
          row_scales_ = arena.take<float>(tiles * Kernels::kRows);
        }) {}

  void compute() const {
    parallel_for(tiling_.tile_count, [&](int tile) { encode(tile); });
    const auto multiply = [&](int task) { multiply_panel(tiling_.bands[task / shape_.count], task % shape_.count); };
    const Streams next = tiling_.band_count == 1 ? shape_.matrix.next.weights : Streams{};
    parallel_for(tiling_.band_count * shape_.count, multiply, next);
  }

 private:
  static int tile_rows(const Matmul& job) {
    int most = 0;
    for (int group = 0; group < job.group_count; ++group) most = max(most, job.groups[group].rows);
    return most && most <= kMostStoredTiles * Kernels::kStoredRows ? Kernels::kStoredRows : Kernels::kRows;
  }

  // A tile's inputs are [part, row].
  Inputs* inputs(int tile, int block = 0) const {
    return inputs_ + (size_t(tiling_.first_rows[tile]) * shape_.blocks + block * tiling_.rows(tile)) * Kernels::kParts;
  }

  void encode(int tile) const {
    const int width = shape_.matrix.inputs, rows = tiling_.rows(tile);
    for (int at = 0, row = tiling_.first_rows[tile]; at < rows; ++at, ++row) {
      const float* const input = job_.input + size_t(job_.sources ? job_.sources[row] : row) * width;
      row_scales_[row] = Kernels::encode(input, width, inputs(tile) + at, rows);
    }
  }

  void multiply_panel(Band band, int panel) const {
    const int first = tiling_.first_rows[band.first_tile], rows = tiling_.first_rows[band.end_tile] - first;
    const Block<Type> blocks = BlockPanels<Type>{*band.matrix}[panel];
    Floats totals[kBandRows][2];
    for (int row = 0; row < rows; ++row) totals[row][0] = totals[row][1] = Floats{};
    const bool is_few = band.tiles() <= kMostStoredTiles && tiling_.rows(band.first_tile) <= Kernels::kStoredRows;
    is_few ? multiply_few(band, blocks, totals) : multiply_many(band, blocks, totals);
    shape_.emit(job_, panel, first, rows, [&](int row, Floats* results) {
      UNROLL for (int v = 0; v < 2; ++v) results[v] = totals[row][v] * row_scales_[first + row];
    });
  }

  INLINE void multiply_few(Band band, Block<Type> blocks, Totals totals) const {
    if constexpr (Kernels::kStoredRows > 0) {
      for (int tile = band.first_tile; tile < band.end_tile; totals += tiling_.rows(tile++)) {
        with_count<Kernels::kStoredRows>(tiling_.rows(tile), [&](auto rows) {
          Kernels::template multiply_stored<decltype(rows)::value>(inputs(tile), blocks, shape_.blocks, totals);
        });
      }
    }
  }

  // Each tile prefetches its share of a later slice, so the fewer the tiles, the shorter the slices.
  INLINE void multiply_many(Band band, Block<Type> blocks, Totals band_totals) const {
    const int paced = band.tiles() * kMostBurstLines * 64 / (Type::kBytes * kPanelWidth);
    const int slice = max(1, min(paced, kSliceInputs / Type::kWeights)), ahead = max(slice, Block<Type>::kAhead);
    typename Kernels::Unpacked unpacked[kSliceInputs / Type::kWeights * Kernels::kParts];
    for (int block = 0; block < shape_.blocks; block += slice) {
      const int count = min(slice, shape_.blocks - block);
      Kernels::unpack(blocks + block, count, unpacked);
      Totals totals = band_totals;
      for (int tile = band.first_tile; tile < band.end_tile; totals += tiling_.rows(tile++)) {
        (blocks + (block + ahead)).prefetch_share(count, tile - band.first_tile, band.tiles());
        with_count<Kernels::kRows>(tiling_.rows(tile), [&](auto rows) {
          Kernels::template multiply_unpacked<decltype(rows)::value>(inputs(tile, block), unpacked, count, totals);
        });
      }
    }
  }

  const Matmul& job_;
  const BlockPanels<Type> shape_;  // any of the job's weights
  Inputs* inputs_;
  float* row_scales_;
  const Tiling tiling_;
};

}  // namespace
}  // namespace trunkline
