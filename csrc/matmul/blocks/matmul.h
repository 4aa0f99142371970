// Matmul on GGUF weights, for any number of rows, which may be grouped by expert.
//
// One row multiplies the blocks as they are stored. More rows share a copy of them, unpacked to bytes a slice at a
// time so that it stays in the L1 cache. The arithmetic is the same either way.
#pragma once

#include "matmul/blocks/dot.h"
#include "matmul/tiling.h"

namespace trunkline {
namespace {

#ifndef TUNE
#define TUNE constexpr
#endif
TUNE int kBandRows = 128;
TUNE int kMostSliceInputs = 512;
TUNE int kStoredAheadBytes = 1024;  // in each stream
TUNE int kSliceLines = 16;
constexpr int kMostBandRows = 512;

template <class Dot, int Rows, class Group>
NOINLINE void multiply_unpacked(const typename Dot::Inputs* x, const Group* groups, int count, Floats (*totals)[2]) {
  NO_UNROLL for (const Group* const end = groups + count; groups < end; ++groups, x += Rows) {
    Dot::template add<Rows>(x, *groups, totals);
  }
}

template <class Dot, class Type>
NOINLINE void multiply_stored(const typename Dot::Inputs* x, Block<Type> block, int blocks, Floats* result) {
  const int ahead = ceil_div(kStoredAheadBytes, Block<Type>::kStreamBytes);
  Floats totals[1][2] = {};
  NO_UNROLL for (; blocks > 0; --blocks, block = block + 1) {
    UNROLL for (int group = 0; group < Type::kGroups; ++group, ++x) {
      (block + ahead).prefetch(1, group, Type::kGroups);
      Dot::template add<1>(x, StoredGroup<Type>{block, group}, totals);
    }
  }
  result[0] = totals[0][0], result[1] = totals[0][1];
}

template <class Dot, class Type> class BlockProduct {
  using Inputs = typename Dot::Inputs;
  using Group = UnpackedGroup<Type::kGroupWeights>;

 public:
  explicit BlockProduct(const Matmul& job)
      : job_(job), shape_{*job.groups[0].matrix}, tiling_(job, Dot::kRows, kBandRows / Dot::kRows, [&](Arena& arena, size_t tiles) {
          inputs_ = arena.take<Inputs>(tiles * Dot::kRows * shape_.blocks * Type::kGroups);
          row_scales_ = arena.take<float>(tiles * Dot::kRows);
        }) {}

  void compute() const {
    parallel_for(tiling_.tile_count, [&](int tile) { encode(tile); });
    const int panels = shape_.count;
    parallel_for(
        tiling_.band_count * panels, [&](int task) { multiply_panel(tiling_.bands[task / panels], task % panels); },
        tiling_.band_count == 1 ? shape_.matrix.next.weights : Streams{});
  }

 private:
  // A tile's inputs are [group, row].
  Inputs* inputs(int tile, int block = 0) const {
    return inputs_ + (size_t(tiling_.first_rows[tile]) * shape_.blocks + block * tiling_.rows(tile)) * Type::kGroups;
  }

  void encode(int tile) const {
    const int width = shape_.matrix.inputs, rows = tiling_.rows(tile);
    for (int at = 0, row = tiling_.first_rows[tile]; at < rows; ++at, ++row) {
      const float* const input = job_.input + size_t(job_.sources ? job_.sources[row] : row) * width;
      row_scales_[row] = Dot::encode(input, width, Type::kLargestCode, inputs(tile) + at, rows);
    }
  }

  void multiply_panel(Band band, int panel) const {
    const int first = tiling_.first_rows[band.first_tile], rows = tiling_.first_rows[band.end_tile] - first;
    const Block<Type> blocks = BlockPanels<Type>{*band.matrix}[panel];
    Floats totals[kMostBandRows][2];
    if (!Dot::kReadsStored || rows > 1) {
      for (int row = 0; row < rows; ++row) {
        totals[row][0] = totals[row][1] = Floats{};
        __builtin_prefetch(shape_.output(job_, first + row, panel), 1, 2);
      }
      multiply_slices(band, blocks, totals);
    } else if constexpr (Dot::kReadsStored) {
      multiply_stored<Dot>(inputs(band.first_tile), blocks, shape_.blocks, totals[0]);
    }
    shape_.emit(job_, panel, first, rows, [&](int row, Floats* results) {
      UNROLL for (int v = 0; v < 2; ++v) results[v] = totals[row][v] * row_scales_[first + row];
    });
  }

  // Each tile prefetches its share of a later slice. Few tiles take short slices, so that memory is read at an even pace.
  INLINE void multiply_slices(Band band, Block<Type> blocks, Floats (*totals)[2]) const {
    const int tiles = band.tiles(), paced = tiles * kSliceLines * 64 / (Type::kBytes * kPanelWidth);
    const int slice = max(1, min(paced, kMostSliceInputs / Type::kWeights));
    const int ahead = max(slice, ceil_div(kStoredAheadBytes, Block<Type>::kStreamBytes));
    Group groups[1024 / Type::kGroupWeights];
    for (int block = 0; block < shape_.blocks; block += slice) {
      const int count = min(slice, shape_.blocks - block);
      unpack(blocks + block, count, groups);
      Floats(*tile_totals)[2] = totals;
      for (int tile = band.first_tile; tile < band.end_tile; tile_totals += tiling_.rows(tile++)) {
        (blocks + (block + ahead)).prefetch(count, tile - band.first_tile, tiles);
        with_count<Dot::kRows>(tiling_.rows(tile), [&](auto rows) {
          multiply_unpacked<Dot, decltype(rows)::value>(inputs(tile, block), groups, count * Type::kGroups, tile_totals);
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
