// How a weight lies in memory, for one arithmetic, as that arithmetic's own units or as 8-bit ones.
#pragma once

#include "int8.h"
#include "threads.h"

namespace trunkline {
namespace {

// Few rows are bound by memory, and one core reads several streams half as fast again as one.
constexpr int kStreams = 4;

// The streams for `units` units in each. Their gap is odd, so as not to share cache sets.
INLINE Dealt<kStreams> streams_of(size_t units) { return {(units / kPanelWidth | 1) * kPanelWidth}; }

template <class Format> struct Panel {
  typename Format::Stored* units;
  Dealt<kStreams> dealt;
  int vectors;
  const uint8_t* multipliers;  // [group, kPanelWidth], if it is 8-bit
};

// Format is Dot, or Int8<Dot>.
template <class Dot, class Format = Dot> struct Panels {
  using Stored = typename Format::Stored;
  static constexpr bool kInt8 = !__is_same(Dot, Format);

  const Matrix& matrix;
  const int vectors = vectors_for<Dot>(matrix.inputs);
  const int count = matrix.gated ? ceil_div(matrix.outputs, kLanes) : ceil_div(matrix.outputs, kPanelWidth);
  const size_t panel_size = size_t(vectors) * kLanes * kPanelWidth / kStreams;  // in each stream
  const size_t groups = kInt8 ? ceil_div(matrix.inputs, kGroupInputs) : 0;
  const Dealt<kStreams> dealt = streams_of(count * panel_size);

  Stored* units(int panel) const { return reinterpret_cast<Stored*>(matrix.memory) + panel * panel_size; }
  // After the streams come each column's scale, then each column's excess, and then the multipliers.
  float* scales(int panel) const {
    return reinterpret_cast<float*>(units(0) + kStreams * dealt.gap) + panel * kPanelWidth;
  }
  uint32_t* excesses(int panel) const { return reinterpret_cast<uint32_t*>(scales(count + panel)); }
  uint8_t* multipliers(int panel) const {
    return reinterpret_cast<uint8_t*>(excesses(count)) + panel * groups * kPanelWidth;
  }
  size_t bytes() const {
    return kStreams * dealt.gap * sizeof(Stored) + count * kPanelWidth * (sizeof(Encoding) + groups);
  }
  Panel<Format> operator[](int panel) const { return {units(panel), dealt, vectors, multipliers(panel)}; }

  size_t panel_bytes() const { return panel_size * sizeof(Stored); }  // in each stream
  INLINE void prefetch(int panel, int line) const {
    UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(reinterpret_cast<const char*>(units(panel) + stream * dealt.gap) + 64 * line, 0, 2);
    }
  }

  int first_output(int panel) const { return panel * (matrix.gated ? kLanes : kPanelWidth); }
  float* output(const Matmul& job, int row, int panel) const {
    return job.output + size_t(row) * matrix.outputs + first_output(panel);
  }

  // Writes a panel's results for `rows` rows. `product(row, v)` counts them from `first_row`.
  template <class Product>
  INLINE void emit(const Matmul& job, int panel, int first_row, int rows, Product product) const {
    const Matrix shape = matrix;  // a copy, which the stores cannot touch
    const int left = shape.outputs - first_output(panel);
    const bool is_gelu = job.gelu;
    float* to = output(job, first_row, panel);
    for (int row = 0; row < rows; ++row, to += shape.outputs) {
      const Floats a = product(row, 0), b = product(row, 1);
      store(to, shape.gated ? (is_gelu ? gelu(a) : silu(a)) * b : a, left);
      if (!shape.gated) store(to + kLanes, b, left - kLanes);
    }
  }

  // `half` is 0, or 1 for the second weight of a gated matrix. The padding must be zero already.
  template <class T> void pack(const T* source, int half) const {
    parallel_for(ceil_div(matrix.outputs, kPanelWidth), [&](int task) {
      for (int row = task * kPanelWidth; row < min(matrix.outputs, (task + 1) * kPanelWidth); ++row) {
        const int panel = matrix.gated ? row / kLanes : task;
        const int column = matrix.gated ? half * kLanes + row % kLanes : row % kPanelWidth;
        const T* const weights = source + size_t(row) * matrix.inputs;
        Stored* const to = units(panel) + column;
        Encoding encoding;
        if constexpr (kInt8) {
          encoding = Format::encode_column(weights, matrix.inputs, to, dealt, multipliers(panel) + column);
        } else {
          encoding = encode_column<Dot>(weights, matrix.inputs, kLargestInMatmul, to, dealt);
        }
        scales(panel)[column] = encoding.scale;
        excesses(panel)[column] = encoding.excess;
      }
    });
  }

  void unpack(int index, float* row) const {
    const int panel = index / kPanelWidth, column = index % kPanelWidth;
    for (int vector = 0; vector < vectors; ++vector) {
      Stored stored[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) stored[lane] = units(panel)[dealt.offset(vector, lane) + column];
      Floats parts[Dot::kDepth];
      if constexpr (kInt8) {
        uint8_t same[kLanes];
        memset(same, multipliers(panel)[vector / Format::kGroupVectors * kPanelWidth + column], kLanes);
        Dot::decode(Format::widen(stored, Format::spread(same)), parts);
      } else {
        Dot::decode(Dot::load_units(stored), parts);
      }
      for (int part = 0; part < Dot::kDepth; ++part) {
        const int at = (vector * Dot::kDepth + part) * kLanes;
        store(row + at, parts[part] * scales(panel)[column], matrix.inputs - at);
      }
    }
  }
};

// Calls `body` with each group of an 8-bit panel: its first vector, its vectors, and a way to load its units.
template <class Dot, class Body> INLINE void for_each_group(const Panel<Int8<Dot>>& panel, Body body) {
  using Format = Int8<Dot>;
  const uint8_t* multipliers = panel.multipliers;
  for (int first = 0; first < panel.vectors; first += Format::kGroupVectors, multipliers += kPanelWidth) {
    __builtin_prefetch(multipliers + 256);
    const Bits spread[2] = {Format::spread(multipliers), Format::spread(multipliers + kLanes)};
    body(first, min(Format::kGroupVectors, panel.vectors - first),
         [&](const typename Format::Stored* units, int v) { return Format::widen(units + v * kLanes, spread[v]); });
  }
}

// A copy in the task's scratch, for a panel that will be multiplied many times.
template <class Dot> NOINLINE Panel<Dot> widened(const Panel<Int8<Dot>> narrow) {
  using Stored = typename Dot::Stored;
  const Dealt<kStreams> dealt = streams_of(size_t(narrow.vectors) * kLanes * kPanelWidth / kStreams);
  Stored* const units = reinterpret_cast<Stored*>(scratch(kStreams * dealt.gap * sizeof(Stored)));
  for_each_group(narrow, [&](int first, int vectors, auto load_units) {
    for (int vector = first; vector < first + vectors; ++vector) {
      const auto* const from = narrow.units + narrow.dealt.offset(vector, 0);
      Stored* const to = units + dealt.offset(vector, 0);
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        UNROLL for (int v = 0; v < 2; ++v) {
          Dot::store_units(to + dealt.offset(0, lane) + v * kLanes, load_units(from + narrow.dealt.offset(0, lane), v));
        }
      }
    }
  });
  return {units, dealt, narrow.vectors, nullptr};
}

template <class Dot, class Put> INLINE Encoding encode_input(const Matmul& job, int row, Put put) {
  const int inputs = job.groups[0].matrix->inputs;
  const float* const input = job.input + size_t(job.sources ? job.sources[row] : row) * inputs;
  return encode_row<Dot>(input, inputs, kLargestInMatmul, put);
}

template <class Body> INLINE auto with_panels(const Matrix& matrix, Body body) {
  return with_type(matrix.dtype, [&](auto* type) {
    using Ways = decltype(arithmetic_of(type));
    if (matrix.int8) return body(Panels<typename Ways::Int8Weights, Int8<typename Ways::Int8Weights>>{matrix});
    return body(Panels<typename Ways::Weights>{matrix});
  });
}

size_t packed_bytes(const Matrix& matrix) {
  return with_panels(matrix, [](const auto& panels) { return panels.bytes(); });
}

Streams streams(const Matrix& matrix) {
  return with_panels(matrix, [&](const auto& panels) {
    return Streams{matrix.memory, panels.dealt.gap * sizeof(*panels.units(0)), kStreams};
  });
}

void pack(const Matrix& matrix, const void* source, Dtype source_dtype, int half) {
  with_panels(matrix, [&](const auto& panels) {
    with_type(source_dtype,
              [&](auto* type) { panels.pack(static_cast<decltype(type)>(const_cast<void*>(source)), half); });
  });
}

void embed(const Matrix& matrix, const int32_t* tokens, int rows, float* output) {
  with_panels(matrix, [&](const auto& table) {
    parallel_for(rows, [&](int row) { table.unpack(tokens[row], output + size_t(row) * matrix.inputs); });
  });
}

}  // namespace
}  // namespace trunkline
