// Matmul on packed weights, for any number of rows.
#pragma once

#include "dot.h"
#include "threads.h"

namespace trunkline {
namespace {

// A block of input rows stays in the L2 cache while the panels stream past it.
constexpr int kRowBlockBytes = 192 << 10;
constexpr int kLeastBlockTiles = 12;
// Few rows are bound by memory, and one core reads several streams half as fast again as one.
constexpr int kStreams = 4;
constexpr int kPrefetchBytes = 512;  // in each stream

template <class Dot> struct Panels {
  using Stored = typename Dot::Stored;
  const Matrix& matrix;
  const int vectors = vectors_for<Dot>(matrix.inputs);
  const int count = ceil_div(matrix.outputs, matrix.gated ? kLanes : kPanelWidth);
  const size_t panel_size = size_t(vectors) * kLanes * kPanelWidth / kStreams;  // in each stream
  const Dealt<kStreams> dealt{(count * panel_size / kPanelWidth | 1) *
                              kPanelWidth};  // odd, so as not to share cache sets

  Stored* panel(int index) const { return reinterpret_cast<Stored*>(matrix.memory) + index * panel_size; }
  Stored* column(int index) const { return panel(index / kPanelWidth) + index % kPanelWidth; }
  // After the streams come each column's scale, and then each column's excess.
  float* scales() const { return reinterpret_cast<float*>(panel(0) + kStreams * dealt.gap); }
  uint32_t* excesses() const { return reinterpret_cast<uint32_t*>(scales() + count * kPanelWidth); }
  size_t bytes() const { return kStreams * dealt.gap * sizeof(Stored) + count * kPanelWidth * sizeof(Encoding); }

  // `half` is 0, or 1 for the second weight of a gated matrix. The padding must be zero already.
  template <class T> void pack(const T* source, int half) const {
    parallel_for(ceil_div(matrix.outputs, kPanelWidth), [&](int task) {
      for (int row = task * kPanelWidth; row < min(matrix.outputs, (task + 1) * kPanelWidth); ++row) {
        const int index = matrix.gated ? row / kLanes * kPanelWidth + half * kLanes + row % kLanes : row;
        const T* const weights = source + size_t(row) * matrix.inputs;
        const Encoding encoding = encode_column<Dot>(weights, matrix.inputs, column(index), dealt);
        scales()[index] = encoding.scale;
        excesses()[index] = encoding.excess;
      }
    });
  }

  void unpack(int index, float* row) const {
    const Stored* units = column(index);
    for (int vector = 0; vector < vectors; ++vector) {
      Stored stored[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) stored[lane] = units[dealt.offset(vector, lane)];
      Floats parts[Dot::kDepth];
      Dot::decode(Dot::load_units(stored), parts);
      for (int part = 0; part < Dot::kDepth; ++part) {
        const int at = (vector * Dot::kDepth + part) * kLanes;
        store(row + at, parts[part] * scales()[index], matrix.inputs - at);
      }
    }
  }
};

INLINE Floats silu(Floats x) { return x / (1 + exp2(max(splat(-87), x) * -kLog2E)); }

template <class Dot> class Product {
  static constexpr int kTileRows = Dot::kRows;

 public:
  Product(const Panels<Dot>& weights, int rows, float* output)
      : weights_(weights), rows_(rows), tiles_(ceil_div(rows, kTileRows)), output_(output) {
    const size_t tile_vectors = size_t(weights.vectors) * kTileRows;
    encoded_ = reinterpret_cast<Bits*>(scratch(tiles_ * tile_vectors * sizeof(Bits) + rows * sizeof(Encoding)));
    encodings_ = reinterpret_cast<Encoding*>(encoded_ + tiles_ * tile_vectors);
  }

  void compute(const float* input) const {
    const int inputs = weights_.matrix.inputs;
    parallel_for(tiles_, [&](int index) {
      for (int row = first_row(index); row < first_row(index + 1); ++row) {
        Bits* const place = tile(index) + row - first_row(index);
        encodings_[row] = encode_row<Dot>(input + size_t(row) * inputs, inputs,
                                          [=](int vector, Bits units) { place[vector * kTileRows] = units; });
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
  using Sum = typename Dot::Sum;
  static constexpr int kUnitBytes = kPanelWidth * sizeof(typename Dot::Stored);

  // Rows are spread evenly: two middling tiles are quicker than a full one and a scrap.
  int first_row(int index) const { return index * least_rows_ + min(index, rows_ - tiles_ * least_rows_); }
  Bits* tile(int index) const { return encoded_ + size_t(index) * weights_.vectors * kTileRows; }

  int first_output(int panel) const { return panel * (weights_.matrix.gated ? kLanes : kPanelWidth); }
  float* output_at(int row, int panel) const {
    return output_ + size_t(row) * weights_.matrix.outputs + first_output(panel);
  }

  // Each tile prefetches its share of the next panel, so that memory is read at an even pace.
  void multiply_panel(int panel, int first_tile, int end_tile) const {
    const int tiles = end_tile - first_tile;
    const size_t panel_bytes = weights_.panel_size * sizeof(typename Dot::Stored);
    const char* ahead = reinterpret_cast<const char*>(weights_.panel(panel));
    ahead += tiles > 1 ? panel_bytes : kPrefetchBytes;
    const size_t share = panel_bytes / tiles, pace = ceil_div(kUnitBytes, tiles);
    for (int index = first_tile; index < end_tile; ++index, ahead += share) {
      const int first = first_row(index), count = first_row(index + 1) - first;
      for (int row = first; row < first + count; ++row) __builtin_prefetch(output_at(row, panel), 1);
      Sum sums[kTileRows][2];
      with_count<kTileRows>(count, [&](auto rows) {
        multiply_tile<decltype(rows)::value>(panel, index, ahead, pace, sums);
      });
      store_tile(panel, first, count, sums);
    }
  }

  template <int Rows>
  NOINLINE void multiply_tile(int panel, int index, const char* ahead, size_t pace, Sum (*result)[2]) const {
    const Dealt<kStreams> dealt = weights_.dealt;
    Sums<Dot, Rows, 2> sums;
    sums.multiply(tile(index), weights_.panel(panel), weights_.vectors, dealt, [&](int unit) {
      const char* const line = ahead + unit % kStreams * dealt.gap * sizeof(typename Dot::Stored);
      UNROLL for (int at = 0; at < kUnitBytes; at += 64) __builtin_prefetch(line + at, 0, 2);
      if (unit % kStreams == kStreams - 1) ahead += pace;
    });
    sums.copy_to(result);
  }

  INLINE void store_tile(int panel, int first, int count, const Sum (*sums)[2]) const {
    const Matrix matrix = weights_.matrix;
    const int left = matrix.outputs - first_output(panel);
    const float* const scales = weights_.scales() + panel * kPanelWidth;
    const Bits* const excesses = reinterpret_cast<const Bits*>(weights_.excesses() + panel * kPanelWidth);
    const Encoding* const rows = encodings_ + first;
    const auto product = [=](int row, int v) {
      if constexpr (!Dot::kScaled) return Dot::total(sums[row][v]);
      const Sum exact = Sum(Bits(sums[row][v]) - excesses[v] - rows[row].excess);
      return Dot::total(exact) * (load(scales + v * kLanes) * rows[row].scale);
    };
    float* output = output_at(first, panel);
    for (int row = 0; row < count; ++row, output += matrix.outputs) {
      const Floats a = product(row, 0), b = product(row, 1);
      store(output, matrix.gated ? silu(a) * b : a, left);
      if (!matrix.gated) store(output + kLanes, b, left - kLanes);
    }
  }

  const Panels<Dot>& weights_;
  const int rows_, tiles_;
  const int least_rows_ = rows_ / max(tiles_, 1);
  float* const output_;
  Bits* encoded_;
  Encoding* encodings_;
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
