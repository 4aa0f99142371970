// Attention for many queries, as in a prefill or on a shared prefix. Arithmetic bounds it, so each block
// of keys and values is repacked once, and queries lie in the vector lanes: the softmax then needs no
// shuffle, and both products are the matmul's own inner loop.
#pragma once

#include "attention_view.h"
#include "dot.h"
#include "threads.h"

namespace trunkline {
namespace {

template <class T> class ManyQueries {
  using Dot = typename Arithmetic<T>::Attention;
  using Stored = typename Dot::Stored;

 public:
  explicit ManyQueries(const TaskView<T>& view) : view_(view) {
    Arena measured;
    lay_out(measured);
    Arena arena{scratch(measured.used)};
    lay_out(arena);
    memset(queries_, 0, panels_ * panel_size_ * sizeof(Stored));
    memset(outputs_, 0, panels_ * 2 * padded_dim_ * sizeof(Floats));
    for (int panel = 0; panel < panels_; ++panel) pack_queries(panel);
  }

  void run() {
    const int keys = view_.task.keys;
    for (int first = 0; first < keys; first += kBlock) {
      const int count = min(kBlock, keys - first);
      pack_keys(first, count);
      pack_values(first, count);
      for (int panel = 0; panel < panels_; ++panel) {
        prefetch(min(keys, first + kBlock + panel * kBlock / panels_), min(keys, first + kBlock + (panel + 1) * kBlock / panels_));
        const int end = min(view_.queries, (panel + 1) * kPanelWidth);
        const int visible = min(count, view_.visible(end - 1) - first);
        if (visible <= 0) continue;
        if (end - panel * kPanelWidth > kLanes) {
          attend_block<2>(panel, first, visible);
        } else {
          attend_block<1>(panel, first, visible);
        }
      }
    }
    for (int query = 0; query < view_.queries; ++query) finish(query);
  }

 private:
  static constexpr int kBlock = 144;
  // A block's weights, each at most kFullWeight, have a length of at most 12 times that. Times
  // kValueLength, with room for rounding, that is under 2^31.
  static constexpr float kFullWeight = Dot::kScaled ? 10800 : 1;
  static constexpr float kValueLength = 16384;

  struct Lanes {
    Floats scale, most, sum;
    Ints visible;
  };

  void lay_out(Arena& arena) {
    queries_ = arena.take<Stored>(panels_ * panel_size_);
    lanes_ = arena.take<Lanes>(panels_ * 2);
    outputs_ = arena.take<Floats>(panels_ * 2 * padded_dim_);
    keys_ = arena.take<Bits>(kBlock * dim_vectors_);
    key_scales_ = arena.take<float>(kBlock);
    values_ = arena.take<uint32_t>(kBlock / Dot::kDepth * padded_dim_);
    value_scales_ = arena.take<float>(padded_dim_);
    scores_ = arena.take<Floats>(kBlock * 2);
    weights_ = arena.take<Stored>(kBlock / Dot::kDepth * kPanelWidth);
  }

  void pack_queries(int panel) {
    for (int v = 0; v < 2; ++v) lanes_[panel * 2 + v] = {Floats{}, splat(kHiddenScore), Floats{}, Ints{}};
    for (int query = panel * kPanelWidth; query < min(view_.queries, (panel + 1) * kPanelWidth); ++query) {
      Stored* column = queries_ + panel * panel_size_ + query % kPanelWidth;
      Lanes& lanes = lanes_[query / kLanes];
      lanes.scale[query % kLanes] = encode_column<Dot>(view_.query(query), view_.dim, column) * view_.score_scale;
      lanes.visible[query % kLanes] = view_.visible(query);
    }
  }

  void prefetch(int first, int end) const {
    for (int key = first; key < end; ++key) {
      view_.prefetch(view_.key(key));
      view_.prefetch(view_.value(key));
    }
  }

  // Whole tiles are multiplied, so the last key is repeated to fill one. Its copies are masked.
  void pack_keys(int first, int count) {
    for (int key = 0; key < round_up(count, kTileRows); ++key) {
      Bits* tile = keys_ + key / kTileRows * kTileRows * dim_vectors_;
      key_scales_[key] = encode_tile_row<Dot>(view_.key(first + min(key, count - 1)), view_.dim, tile, key % kTileRows);
    }
  }

  // Here the sum runs over keys, so a unit holds one dimension of kDepth keys.
  void pack_values(int first, int count) {
    const T* rows[kBlock];
    const int padded = round_up(count, Dot::kDepth);
    for (int key = 0; key < padded; ++key) rows[key] = view_.value(first + min(key, count - 1));
    for (int at = 0; at < view_.dim; at += kLanes) {
      const int left = view_.dim - at;
      Floats scale = splat(1);
      if constexpr (Dot::kScaled) {
        Floats squares[2] = {};
        for (int key = 0; key < padded; key += 2) {
          UNROLL for (int odd = 0; odd < 2; ++odd) {
            const Floats x = load(rows[key + odd] + at, left);
            squares[odd] += x * x;
          }
        }
        UNROLL for (int lane = 0; lane < kLanes; ++lane) scale[lane] = __builtin_sqrtf(squares[0][lane] + squares[1][lane]);
        scale = scale / kValueLength + kTinyScale;
      }
      store(value_scales_ + at, scale);
      const Floats inverse = Dot::kScaled ? 1 / scale : scale;
      for (int key = 0; key < padded; key += Dot::kDepth) {
        Floats parts[Dot::kDepth];
        UNROLL for (int part = 0; part < Dot::kDepth; ++part) parts[part] = load(rows[key + part] + at, left) * inverse;
        write(values_ + key / Dot::kDepth * padded_dim_ + at, Dot::encode(parts));
      }
    }
  }

  template <int Vectors> void attend_block(int panel, int first, int count) {
    Floats most[Vectors], fade[Vectors], gain[Vectors];
    const int padded = round_up(count, kTileRows);
    if (first + padded <= view_.visible(panel * kPanelWidth)) {
      score<Vectors, false>(panel, first, padded, most);
    } else {
      score<Vectors, true>(panel, first, padded, most);
    }
    const int units = ceil_div(count, Dot::kDepth);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      // Weights are relative to the block's own best score, so that a faint block keeps its precision.
      const Floats sum = weigh(v, units, most[v]);
      Lanes& lanes = lanes_[panel * 2 + v];
      const Floats raised = max(lanes.most, most[v]);
      fade[v] = exp2(lanes.most - raised);
      gain[v] = exp2(most[v] - raised);
      lanes.sum = lanes.sum * fade[v] + sum * gain[v];
      lanes.most = raised;
      gain[v] /= kFullWeight;
    }
    for (int at = 0; at < view_.dim; at += kTileRows) {
      with_count<kTileRows / 2>((view_.dim - at) / 2, [&](auto pairs) {
        add_values<2 * decltype(pairs)::value, Vectors>(outputs_ + (panel * padded_dim_ + at) * 2, at, units, fade, gain);
      });
    }
  }

  template <int Vectors, bool Masked> __attribute__((noinline)) void score(int panel, int first, int count, Floats* most) {
    const Lanes* lanes = lanes_ + panel * 2;
    UNROLL for (int v = 0; v < Vectors; ++v) most[v] = splat(kHiddenScore);
    for (int key = 0; key < count; key += kTileRows) {
      Sums<Dot, kTileRows, Vectors> sums;
      sums.multiply(keys_ + key * dim_vectors_, queries_ + panel * panel_size_, dim_vectors_, [](int) {});
      Floats* const scores = scores_ + key * 2;
      const float* const key_scales = key_scales_ + key;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Floats best = most[v];
        UNROLL for (int row = 0; row < kTileRows; ++row) {
          Floats score = Dot::total(sums.at[row][v]) * lanes[v].scale;
          if constexpr (Dot::kScaled) score *= key_scales[row];
          if constexpr (Masked) score = lanes[v].visible > first + key + row ? score : splat(kHiddenScore);
          scores[row * 2 + v] = score;
          best = max(best, score);
        }
        most[v] = best;
      }
    }
  }

  INLINE Floats weigh(int vector, int units, Floats most) {
    const Floats* const scores = scores_ + vector;
    Stored* const weights = weights_ + vector * kLanes;
    Floats sums[Dot::kDepth] = {};
    for (int unit = 0; unit < units; ++unit) {
      Floats parts[Dot::kDepth];
      UNROLL for (int part = 0; part < Dot::kDepth; ++part) {
        const Floats weight = exp2<Dot::kDepth == 2>(scores[(unit * Dot::kDepth + part) * 2] - most);
        sums[part] += weight;
        parts[part] = weight * kFullWeight;
      }
      Dot::store_units(weights + unit * kPanelWidth, Dot::encode(parts));
    }
    return Dot::kDepth == 2 ? sums[0] + sums[Dot::kDepth - 1] : sums[0];
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void add_values(Floats* outputs, int at, int units, const Floats* fade, const Floats* gain) {
    Sums<Dot, Rows, Vectors> sums;
    const uint32_t* values = values_ + at;
    const Stored* weights = weights_;
    _Pragma("GCC unroll 4") for (int unit = 0; unit < units; ++unit, values += padded_dim_, weights += kPanelWidth) {
      sums.template add<1>(values, weights);
    }
    const float* const scales = value_scales_ + at;
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Floats added = Dot::total(sums.at[row][v]) * gain[v];
        if constexpr (Dot::kScaled) added *= scales[row];
        outputs[row * 2 + v] = outputs[row * 2 + v] * fade[v] + added;
      }
    }
  }

  void finish(int query) const {
    const Lanes& lanes = lanes_[query / kLanes];
    const float sum = lanes.sum[query % kLanes], inverse = sum == 0 ? 0 : 1 / sum;
    const float* column = reinterpret_cast<const float*>(outputs_ + query / kPanelWidth * padded_dim_ * 2) + query % kPanelWidth;
    float* result = view_.result(query, lanes.most[query % kLanes], sum);
    for (int at = 0; at < view_.dim; ++at) result[at] = column[at * kPanelWidth] * inverse;
  }

  const TaskView<T>& view_;
  const int panels_ = ceil_div(view_.queries, kPanelWidth);
  const int dim_vectors_ = vectors_for<Dot>(view_.dim);
  const int padded_dim_ = round_up(view_.dim, kLanes);
  const int panel_size_ = dim_vectors_ * kLanes * kPanelWidth;
  Stored *queries_, *weights_;
  Lanes* lanes_;     // for each vector of queries
  Floats* outputs_;  // [panel, dim, 2]
  Floats* scores_;   // [key, 2]
  Bits* keys_;
  uint32_t* values_;  // [unit, dim]
  float *key_scales_, *value_scales_;
};

}  // namespace
}  // namespace trunkline
