// A block's products for many queries. Arithmetic bounds them, so the block is repacked once, as panels for the
// matmul's own inner loop.
#pragma once

#include "attention/batch.h"

namespace trunkline {
namespace {

// kPanelWidth keys by a head's elements, or kPanelWidth elements by a block's values.
struct PackedPanel {
  Bits corrections[2];  // minus each column's excess
  Bits units[][2];
};

// Multiplies whole tiles of queries by a panel, over the given `vectors` of their rows. Each query gets two vectors of
// `results`. Without `Exact`, those are too large by the query's excess.
template <class Dot, int Rows, bool Exact>
NOINLINE void multiply_tiles(const BatchProduct<Dot>& product, Range queries, const PackedPanel& panel, Range vectors,
                             ForBatch<typename Dot::Sum>* results, Prefetcher& ahead) {
  const ForBatch<Bits>& first_rows = product.rows[vectors.first];
  const uint32_t* const excesses = product.excesses;
  for (int query = queries.first; query < queries.end; query += Rows) {
    Sums<Dot, Rows> sums;
    UNROLL for (int row = 0; row < (Dot::kScaled ? Rows : 0); ++row) {
      const Bits excess = Exact ? broadcast(excesses + query + row) : Bits{};
      UNROLL for (int v = 0; v < 2; ++v) sums.at[row][v] = typename Dot::Sum(panel.corrections[v] - excess);
    }
    const Bits(*columns)[2] = panel.units + vectors.first * kLanes;
    const Bits* tile = first_rows + query;
    ahead.advance();
    NO_UNROLL for (int left = vectors.size(); left; --left, tile += kBatchQueries, columns += kLanes) {
      UNROLL for (int unit = 0; unit < kLanes; unit += Dot::kStep) {
        sums.add(reinterpret_cast<const uint32_t*>(tile) + unit,
                 [=](int step) { return reinterpret_cast<const typename Dot::Stored*>(columns[unit + step]); });
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < 2; ++v) results[v][query + row] = sums.at[row][v];
    }
  }
}

template <bool Exact, class Dot>
INLINE void multiply_panel(const BatchProduct<Dot>& product, const PackedPanel& panel, Range vectors,
                           ForBatch<typename Dot::Sum>* results, Prefetcher& ahead) {
  constexpr bool kExact = Exact && Dot::kScaled;
  const int rest = product.queries % Dot::kRows, tiled = product.queries - rest;
  if (tiled) multiply_tiles<Dot, Dot::kRows, kExact>(product, {0, tiled}, panel, vectors, results, ahead);
  if (!rest) return;
  with_count<Dot::kRows - 1>(rest, [&](auto rows) {
    multiply_tiles<Dot, rows.value, kExact>(product, {tiled, product.queries}, panel, vectors, results, ahead);
  });
}

// Panels are packed when they are first needed. If only one batch will read them, they share a place in the L1 cache.
class PanelCache {
 public:
  void lay_out(Arena& arena, int panels, int units, bool is_reread) {
    const int size = 2 * (units + 1);
    stride_ = is_reread ? size : 0;
    memory_ = arena.take<Bits>(is_reread ? panels * size : size);
    is_packed_ = arena.take<bool>(panels_ = panels);
  }

  void clear() {
    if (stride_) memset(is_packed_, 0, panels_);
  }

  template <class Pack> INLINE const PackedPanel& get(int index, Pack pack) {
    PackedPanel& panel = *reinterpret_cast<PackedPanel*>(memory_ + index * stride_);
    if (!stride_ || !is_packed_[index]) pack(panel);
    is_packed_[index] = true;
    return panel;
  }

 private:
  Bits* memory_;
  bool* is_packed_;
  int panels_, stride_;
};

template <class T, class Dot> class PackedBlock {
 public:
  PackedBlock(const KvBlock<T>& block, Prefetcher& ahead) : block_(block), ahead_(ahead) {}

  void lay_out(Arena& arena, bool has_more_batches) {
    keys_.lay_out(arena, kKeyPanels, vectors_ * kLanes / Dot::kDepth, has_more_batches);
    values_.lay_out(arena, vectors_ / 2, kBlockKeys / Dot::kDepth, has_more_batches);
  }

  void clear() { keys_.clear(), values_.clear(); }

  // As integers, a query's scores are all too large by its excess. Not so int8's, which are then scaled one by one.
  void multiply_keys(const BatchProduct<Dot>& product) {
    for (int index = product.panels.first; index < product.panels.end; ++index) {
      const PackedPanel& panel = keys_.get(index, [&](PackedPanel& to) { pack_keys(index, to); });
      multiply_panel<kIsInt8<T>>(product, panel, {0, vectors_ / Dot::kDepth}, product.sums + 2 * index, ahead_);
    }
  }

  void multiply_values(const BatchProduct<Dot>& product) {
    const Range vectors{product.panels.first * 2 / Dot::kDepth, product.panels.end * 2 / Dot::kDepth};
    for (int index = 0; index < vectors_ / 2; ++index) {
      const PackedPanel& panel = values_.get(index, [&](PackedPanel& to) { pack_values(index, to); });
      multiply_panel<true>(product, panel, vectors, product.sums + 2 * index, ahead_);
    }
  }

 private:
  // Keys go into the lanes, a square at a time.
  NOINLINE void pack_keys(int index, PackedPanel& panel) const {
    const BlockRows<T> keys = block_.keys;
    for (int side = 0; side < 2; ++side) {
      const int first = index * kPanelWidth + side * kLanes;
      Bits(*units)[2] = panel.units;
      Bits correction{};
      for (int v = 0; v < keys.vectors; v += 2, units += kPanelWidth / Dot::kDepth) {
        ahead_.advance();
        const BlockRows<T> part = keys.from(v * kLanes);
        Bits square[kLanes];
        const auto read_square = [&](auto read_row) INLINED {
          UNROLL for (int key = 0; key < kLanes; ++key) square[key] = read_row(part.row(first, key));
          transpose(square);
        };
        if constexpr (Dot::kScaled) {
          Floats rounders[2] = {};
          if constexpr (kRounds<Dot, T>) rounders[0] = keys.rounders[v], rounders[1] = keys.rounders[v + 1];
          read_square([&](const T* pair) { return key_units<Dot>(pair, rounders); });
          UNROLL for (int unit = 0; unit < kLanes; ++unit) {
            units[unit][side] = square[unit];
            if (unit % 2) correction -= Dot::excess(square[unit - 1], square[unit]);
          }
        } else if constexpr (__is_same(T, Bfloat16)) {  // half as many squares, if they are widened afterwards
          read_square([](const T* pair) { return read<Bits>(pair); });
          UNROLL for (int unit = 0; unit < kLanes; ++unit) {
            units[unit][side] = Bits(half_of(square[unit], 0));
            units[kLanes + unit][side] = Bits(half_of(square[unit], 1));
          }
        } else {
          UNROLL for (int half = 0; half < 2; ++half) {
            read_square([=](const T* pair) { return Bits(load_half(pair, half)); });
            UNROLL for (int unit = 0; unit < kLanes; ++unit) units[half * kLanes + unit][side] = square[unit];
          }
        }
      }
      panel.corrections[side] = correction;
    }
  }

  NOINLINE void pack_values(int index, PackedPanel& panel) const {
    const BlockRows<T> values = block_.values.from(index * kPanelWidth);
    Floats rounders[2] = {};
    UNROLL for (int v = 0; v < (kRounds<Dot, T> ? 2 : 0); ++v) rounders[v] = values.rounders[2 * index + v];
    Bits corrections[2] = {};
    const int start = block_.present.first / kPanelWidth * kPanelWidth, end = round_up(block_.present.end, kPanelWidth);
    NO_UNROLL for (int first = start; first < end; first += kLanes * Dot::kDepth) {
      Bits(*const units)[2] = panel.units + first / Dot::kDepth;
      ahead_.advance();
      UNROLL for (int unit = 0; unit < kLanes; unit += 2) {
        Bits packed[2][2];
        UNROLL for (int step = 0; step < 2; ++step) {
          value_units<Dot>(values, first, unit + step, rounders, packed[step]);
          UNROLL for (int half = 0; half < 2; ++half) units[unit + step][half] = packed[step][half];
        }
        if constexpr (Dot::kScaled) {
          UNROLL for (int v = 0; v < 2; ++v) corrections[v] -= Dot::excess(packed[0][v], packed[1][v]);
        }
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) panel.corrections[half] = corrections[half];
  }

  const KvBlock<T>& block_;
  Prefetcher& ahead_;
  const int vectors_ = block_.keys.vectors;
  PanelCache keys_, values_;
};

}  // namespace
}  // namespace trunkline
