// How a weight lies in memory, for one arithmetic, as that arithmetic's own units or as 8-bit ones.
#pragma once

#include "matmul/channels.h"
#include "matmul/columns.h"
#include "matmul/int8.h"

namespace trunkline {
namespace {

// The streams for `units` units in each. Their gap is odd, so as not to share cache sets.
INLINE Dealt<kStreams> streams_of(size_t units) { return {(units / kPanelWidth | 1) * kPanelWidth}; }

template <class Storage> struct Panel {
  typename Storage::Stored* units;
  Dealt<kStreams> dealt;
  int vectors;
  const uint8_t* multipliers;  // [group, kPanelWidth], if it is 8-bit
};

// Storage is Dot, or Int8<Dot>.
template <class Dot, class Storage = Dot> struct Panels : Columns {
  using Stored = typename Storage::Stored;
  static constexpr bool kInt8 = !__is_same(Dot, Storage);
  static constexpr bool kEvened = kInt8 || Dot::kScaled;  // floats need no help with their range

  const int vectors = vectors_for<Dot>(matrix.inputs);
  const size_t panel_size = size_t(vectors) * kLanes * kPanelWidth / kStreams;  // in each stream
  const size_t groups = kInt8 ? ceil_div(matrix.inputs, kGroupInputs) : 0;
  const Dealt<kStreams> dealt = streams_of(count * panel_size);

  Stored* units(int panel) const { return reinterpret_cast<Stored*>(matrix.memory) + panel * panel_size; }
  // After the streams come each column's scale, each column's excess and each input's scale. 8-bit weights go on
  // with the mean, how many times each column holds it, and the multipliers.
  float* scales(int panel) const {
    return reinterpret_cast<float*>(units(0) + kStreams * dealt.gap) + panel * kPanelWidth;
  }
  uint32_t* excesses(int panel) const { return reinterpret_cast<uint32_t*>(scales(count + panel)); }
  float* channel_scales() const { return reinterpret_cast<float*>(excesses(count)); }
  size_t channel_bytes() const { return kEvened ? round_up(matrix.inputs, 2 * kLanes) * sizeof(float) : 0; }
  float* mean() const { return channel_scales() + channel_bytes() / sizeof(float); }
  float* means(int panel) const { return mean() + channel_bytes() / sizeof(float) + panel * kPanelWidth; }
  uint8_t* multipliers(int panel) const {
    return reinterpret_cast<uint8_t*>(means(count)) + panel * groups * kPanelWidth;
  }
  size_t bytes() const {
    const size_t column_bytes = sizeof(Encoding) + (kInt8 ? sizeof(float) + groups : 0);
    return kStreams * dealt.gap * sizeof(Stored) + count * kPanelWidth * column_bytes + channel_bytes() * (1 + kInt8);
  }
  Panel<Storage> operator[](int panel) const { return {units(panel), dealt, vectors, multipliers(panel)}; }

  FirstRead first_read() const {
    const Streams weights{matrix.memory, dealt.gap * sizeof(Stored), kStreams};
    return {weights, reinterpret_cast<const char*>(channel_scales()), channel_bytes()};
  }

  size_t panel_bytes() const { return panel_size * sizeof(Stored); }  // in each stream
  INLINE void prefetch(int panel, int line) const {
    UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(reinterpret_cast<const char*>(units(panel) + stream * dealt.gap) + 64 * line, 0, 2);
    }
  }

  // The padding must be zero already. Returns whether the rows were centered.
  template <class T> bool pack(const WeightRows<T>& rows) const {
    if constexpr (kEvened) {
      EvenChannels<T> channels(rows, channel_scales());
      const bool centered = kInt8 && channels.center(mean());
      for_each_column([&](int panel, int column, int row) {
        const auto [evened, times] = channels[row];
        pack_column(panel, column, evened);
        if (centered) means(panel)[column] = times;
      });
      return centered;
    } else {
      for_each_column([&](int panel, int column, int row) { pack_column(panel, column, rows[row]); });
      return false;
    }
  }

  template <class T> void pack_column(int panel, int column, const T* weights) const {
    Stored* const to = units(panel) + column;
    Encoding encoding;
    if constexpr (kInt8) {
      encoding = Storage::encode_column(weights, matrix.inputs, to, dealt, multipliers(panel) + column);
    } else {
      encoding = encode_column<Dot>(weights, matrix.inputs, kLargestInStrassen, to, dealt);
    }
    scales(panel)[column] = encoding.scale;
    excesses(panel)[column] = encoding.excess;
  }

  void unpack(int index, float* row) const {
    const int panel = index / kPanelWidth, column = index % kPanelWidth;
    for (int vector = 0; vector < vectors; ++vector) {
      Stored stored[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) stored[lane] = units(panel)[dealt.offset(vector, lane) + column];
      Floats parts[Dot::kDepth];
      if constexpr (kInt8) {
        uint8_t same[kLanes];
        memset(same, multipliers(panel)[vector / Storage::kGroupVectors * kPanelWidth + column], kLanes);
        Dot::decode(Storage::widen(stored, Storage::spread(same)), parts);
      } else {
        Dot::decode(Dot::load_units(stored), parts);
      }
      for (int part = 0; part < Dot::kDepth; ++part) {
        const int at = (vector * Dot::kDepth + part) * kLanes;
        Floats weights = parts[part] * scales(panel)[column];
        if (kEvened) weights *= load(channel_scales() + at);
        if (matrix.centered) weights += means(panel)[column] * load(mean() + at);
        store(row + at, weights, matrix.inputs - at);
      }
    }
  }
};

// Calls `body` with each group of an 8-bit panel: its first vector, its vectors, and a way to load its units.
template <class Dot, class Body> INLINE void for_each_group(const Panel<Int8<Dot>>& panel, Body body) {
  using Storage = Int8<Dot>;
  const uint8_t* multipliers = panel.multipliers;
  for (int first = 0; first < panel.vectors; first += Storage::kGroupVectors, multipliers += kPanelWidth) {
    __builtin_prefetch(multipliers + 256);
    const Bits spread[2] = {Storage::spread(multipliers), Storage::spread(multipliers + kLanes)};
    body(first, min(Storage::kGroupVectors, panel.vectors - first),
         [&](const typename Storage::Stored* units, int v) { return Storage::widen(units + v * kLanes, spread[v]); });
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

// What one input is multiplied by, for the panel's vector `v` of columns, before those columns' scales.
template <class Dot, class Storage> INLINE Floats weights_of_input(const Panel<Storage>& panel, unsigned input, int v) {
  const auto* const units = panel.units + panel.dealt.offset(input / kLanes / Dot::kDepth, input % kLanes) + v * kLanes;
  Floats parts[Dot::kDepth];
  if constexpr (__is_same(Dot, Storage)) {
    Dot::decode(Dot::load_units(units), parts);
  } else {
    const uint8_t* const multipliers = panel.multipliers + input / kGroupInputs * kPanelWidth + v * kLanes;
    Dot::decode(Storage::widen(units, Storage::spread(multipliers)), parts);
  }
  return parts[input / kLanes % Dot::kDepth];
}

}  // namespace
}  // namespace trunkline
