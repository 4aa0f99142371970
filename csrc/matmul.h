// Matmul on packed weights, for any number of rows.
#pragma once

#include "dot.h"
#include "threads.h"

namespace trunkline {
namespace {

// A block of input rows stays in the L2 cache while the panels stream past it.
constexpr int kRowBlockBytes = 192 << 10;
constexpr int kLeastBlockTiles = 8;
constexpr int kPrefetchBytes = 4096;

int columns(const Matrix& matrix) {
  return matrix.gated ? 2 * round_up(matrix.outputs, kLanes) : round_up(matrix.outputs, kPanelWidth);
}

template <class Dot> struct Panels {
  using Stored = typename Dot::Stored;
  const Matrix& matrix;
  const int vectors = vectors_for<Dot>(matrix.inputs);
  const int count = columns(matrix) / kPanelWidth;
  const size_t panel_size = size_t(vectors) * kLanes * kPanelWidth;

  Stored* panel(int index) const { return reinterpret_cast<Stored*>(matrix.panels) + index * panel_size; }
  Stored* column(int index) const { return panel(index / kPanelWidth) + index % kPanelWidth; }
  size_t bytes() const { return count * panel_size * sizeof(Stored); }

  // `half` is 0, or 1 for the second weight of a gated matrix. The padding must be zero already.
  template <class T> void pack(const T* source, int half) const {
    parallel_for(ceil_div(matrix.outputs, kPanelWidth), [&](int task) {
      for (int row = task * kPanelWidth; row < min(matrix.outputs, (task + 1) * kPanelWidth); ++row) {
        const int index = matrix.gated ? row / kLanes * kPanelWidth + half * kLanes + row % kLanes : row;
        matrix.scales[index] = encode_column<Dot>(source + size_t(row) * matrix.inputs, matrix.inputs, column(index));
      }
    });
  }

  void unpack(int index, float* row) const {
    const Stored* units = column(index);
    for (int vector = 0; vector < vectors; ++vector) {
      Stored stored[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) stored[lane] = units[(vector * kLanes + lane) * kPanelWidth];
      Floats parts[Dot::kDepth];
      Dot::decode(Dot::load_units(stored), parts);
      for (int part = 0; part < Dot::kDepth; ++part) {
        const int at = (vector * Dot::kDepth + part) * kLanes;
        store(row + at, parts[part] * matrix.scales[index], matrix.inputs - at);
      }
    }
  }
};

INLINE Floats silu(Floats x) { return x / (1 + exp2(min(splat(126), x * -kLog2E))); }

template <class Dot> class Product {
 public:
  Product(const Panels<Dot>& weights, int rows, float* output)
      : weights_(weights), rows_(rows), tiles_(ceil_div(rows, kTileRows)), output_(output) {
    const size_t tile_vectors = size_t(weights.vectors) * kTileRows;
    encoded_ = reinterpret_cast<Bits*>(scratch(tiles_ * tile_vectors * sizeof(Bits) + rows * sizeof(float)));
    scales_ = reinterpret_cast<float*>(encoded_ + tiles_ * tile_vectors);
  }

  void compute(const float* input) const {
    const int inputs = weights_.matrix.inputs;
    parallel_for(tiles_, [&](int index) {
      for (int row = first_row(index); row < first_row(index + 1); ++row) {
        scales_[row] = encode_tile_row<Dot>(input + size_t(row) * inputs, inputs, tile(index), row - first_row(index));
      }
    });
    const int fitting = kRowBlockBytes / (weights_.vectors * kTileRows * int(sizeof(Bits)));
    const int blocks = ceil_div(tiles_, max(fitting, kLeastBlockTiles));
    parallel_for(blocks * weights_.count, [&](int task) {
      const int block = task / weights_.count;
      multiply_panel(task % weights_.count, block * tiles_ / blocks, (block + 1) * tiles_ / blocks);
    });
  }

 private:
  static constexpr int kUnitBytes = kPanelWidth * sizeof(typename Dot::Stored);

  // Rows are spread evenly: two tiles of 4 are quicker than one of 6 and one of 2.
  int first_row(int index) const { return int64_t{index} * rows_ / tiles_; }
  Bits* tile(int index) const { return encoded_ + size_t(index) * weights_.vectors * kTileRows; }

  // Each tile prefetches its share of the next panel, so that memory is read at an even pace.
  void multiply_panel(int panel, int first_tile, int end_tile) const {
    const int tiles = end_tile - first_tile;
    const size_t panel_bytes = size_t(weights_.vectors) * kLanes * kUnitBytes;
    const char* ahead = reinterpret_cast<const char*>(weights_.panel(panel)) + (tiles > 1 ? panel_bytes : kPrefetchBytes);
    for (int index = first_tile; index < end_tile; ++index, ahead += panel_bytes / tiles) {
      with_count<kTileRows>(first_row(index + 1) - first_row(index), [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        if (tiles * 64 >= kLanes * kUnitBytes) {
          multiply_tile<kRows, kLanes>(panel, index, ahead, kLanes * kUnitBytes / tiles);
        } else {
          multiply_tile<kRows, 1>(panel, index, ahead, ceil_div(kUnitBytes, tiles));
        }
      });
    }
  }

  template <int Rows, int UnitsPerPrefetch>
  __attribute__((noinline)) void multiply_tile(int panel, int index, const char* ahead, size_t pace) const {
    Sums<Dot, Rows, 2> sums;
    sums.multiply(tile(index), weights_.panel(panel), weights_.vectors, [&](int unit) {
      if (unit % UnitsPerPrefetch) return;
      __builtin_prefetch(ahead, 0, 2);
      if (UnitsPerPrefetch == 1 && kUnitBytes > 64) __builtin_prefetch(ahead + 64, 0, 2);
      ahead += pace;
    });
    const Matrix& matrix = weights_.matrix;
    const float* column_scales = matrix.scales + panel * kPanelWidth;
    const int first = first_row(index), width = matrix.outputs;
    const int column = panel * (matrix.gated ? kLanes : kPanelWidth);
    UNROLL for (int row = 0; row < Rows; ++row) {
      Floats left = Dot::total(sums.at[row][0]), right = Dot::total(sums.at[row][1]);
      if constexpr (Dot::kScaled) {
        left *= load(column_scales) * scales_[first + row];
        right *= load(column_scales + kLanes) * scales_[first + row];
      }
      float* output = output_ + size_t(first + row) * width + column;
      if (matrix.gated) {
        store(output, silu(left) * right, width - column);
      } else {
        store(output, left, width - column);
        store(output + kLanes, right, width - column - kLanes);
      }
    }
  }

  const Panels<Dot>& weights_;
  const int rows_, tiles_;
  float* const output_;
  Bits* encoded_;
  float* scales_;
};

template <class T> auto panels_of(const Matrix& matrix, T*) { return Panels<typename Arithmetic<T>::Weights>{matrix}; }

size_t packed_bytes(const Matrix& matrix) {
  return with_type(matrix.dtype, [&](auto* type) { return panels_of(matrix, type).bytes(); });
}

void pack(const Matrix& matrix, const void* source, Dtype source_dtype, int half) {
  with_type(matrix.dtype, [&](auto* type) {
    with_type(source_dtype, [&](auto* source_type) {
      panels_of(matrix, type).pack(static_cast<decltype(source_type)>(const_cast<void*>(source)), half);
    });
  });
}

void embed(const Matrix& matrix, const int32_t* tokens, int rows, float* output) {
  with_type(matrix.dtype, [&](auto* type) {
    const auto table = panels_of(matrix, type);
    parallel_for(rows, [&](int row) { table.unpack(tokens[row], output + size_t(row) * matrix.inputs); });
  });
}

void linear(const Matrix& matrix, const float* input, int rows, float* output) {
  with_type(matrix.dtype, [&](auto* type) {
    const auto weights = panels_of(matrix, type);
    Product(weights, rows, output).compute(input);
  });
}

}  // namespace
}  // namespace trunkline
