// Attention for many queries, as in a prefill or on a shared prefix. Arithmetic bounds it, so each block
// of keys and values is repacked once, and queries lie in the vector lanes: the softmax then needs no
// shuffle, and both products are the matmul's own inner loop.
#pragma once

#include "attention_view.h"
#include "dot.h"
#include "threads.h"

namespace trunkline {
namespace {

template <class T, int Dim> class ManyQueries {
  using Dot = typename Arithmetic<T>::Attention;
  using Stored = typename Dot::Stored;
  using Sum = typename Dot::Sum;

 public:
  explicit ManyQueries(const TaskView<T, Dim>& view) : view_(view) {
    Arena measured;
    lay_out(measured);
    Arena arena{scratch(measured.used)};
    lay_out(arena);
    memset(queries_, 0, panels_ * panel_size() * sizeof(Stored));
    memset(outputs_, 0, panels_ * 2 * padded_dim() * sizeof(Floats));
    for (int panel = 0; panel < panels_; ++panel) pack_queries(panel);
  }

  void run() {
    const int keys = view_.task.keys;
    for (int first = 0; first < keys; first += kBlock) {
      const int count = min(kBlock, keys - first);
      prefetched_ = first + kBlock;
      pack(first, count);
      for (int panel = 0; panel < panels_; ++panel) {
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
  // A block's weights, each at most 2^kFullWeight, have a length of at most 12 times that. Times
  // kValueLength, with room for rounding, that is under 2^31.
  static constexpr float kFullWeight = Dot::kScaled ? 13.375f : 0;
  static constexpr float kValueLength = 16384;
  static constexpr float kKeyLength = 32700;  // so that no element can overflow either

  struct Lanes {
    Floats scale, most, sum;
    Ints visible;
  };

  INLINE int dim_vectors() const { return vectors_for<Dot>(view_.dim()); }
  INLINE int padded_dim() const { return round_up(view_.dim(), 4 * kLanes); }
  INLINE int panel_size() const { return dim_vectors() * kLanes * kPanelWidth; }

  void lay_out(Arena& arena) {
    queries_ = arena.take<Stored>(panels_ * panel_size());
    lanes_ = arena.take<Lanes>(panels_ * 2);
    outputs_ = arena.take<Floats>(panels_ * 2 * padded_dim());
    keys_ = arena.take<Bits>(kBlock * dim_vectors());
    values_ = arena.take<uint32_t>(kBlock / Dot::kDepth * padded_dim());
    value_scales_ = arena.take<float>(padded_dim());
    products_ = arena.take<Sum>(max(kBlock, padded_dim()) * 2);
    weights_ = arena.take<Stored>(kBlock / Dot::kDepth * kPanelWidth);
  }

  NOINLINE void pack_queries(int panel) {
    for (int v = 0; v < 2; ++v) lanes_[panel * 2 + v] = {Floats{}, splat(kHiddenScore), Floats{}, Ints{}};
    for (int query = panel * kPanelWidth; query < min(view_.queries, (panel + 1) * kPanelWidth); ++query) {
      Stored* column = queries_ + panel * panel_size() + query % kPanelWidth;
      Lanes& lanes = lanes_[query / kLanes];
      lanes.scale[query % kLanes] = encode_column<Dot>(view_.query(query), view_.dim(), column) * view_.score_scale;
      lanes.visible[query % kLanes] = view_.visible(query);
    }
  }

  // Whole tiles are multiplied, so the last row is repeated to fill one. Its copies are masked.
  void pack(int first, int count) {
    const int padded = round_up(count, kTileRows);
    const T *keys[kBlock], *values[kBlock];
    for (int at = 0; at < padded; ++at) {
      keys[at] = view_.key(first + min(at, count - 1));
      values[at] = view_.value(first + min(at, count - 1));
    }
    pack_keys(keys, padded);
    pack_values(values, padded);
  }

  // One scale serves the whole block, which keeps it out of the work on each score.
  INLINE float longest_key(const T* const* rows, int count) const {
    const int dim = view_.dim();
    Floats most{}, all{};
    for (int key = 0; key < count; key += kTileRows) {
      Floats squares[kTileRows] = {};
      for (int at = 0; at < dim; at += kLanes) {
        UNROLL for (int row = 0; row < kTileRows; ++row) {
          const Floats x = load(rows[key + row] + at, dim - at);
          squares[row] += x * x;
        }
      }
      UNROLL for (int row = 0; row < kTileRows; ++row) most = max(most, squares[row]), all += squares[row];
    }
    return __builtin_sqrtf(min(lane_sum(most), lane_sum(all)));  // both are bounds, and the second keeps a NaN
  }

  NOINLINE void pack_keys(const T* const* rows, int count) {
    if constexpr (Dot::kScaled) key_scale_ = longest_key(rows, count) / kKeyLength + kTinyScale;
    const float inverse = Dot::kScaled ? 1 / key_scale_ : 1;
    Bits* tile = keys_;
    for (int key = 0; key < count; key += kTileRows, tile += kTileRows * dim_vectors()) {
      for (int row = 0; row < kTileRows; ++row) {
        encode_scaled<Dot>(rows[key + row], view_.dim(), inverse,
                           [=](int vector, Bits units) { tile[vector * kTileRows + row] = units; });
      }
    }
  }

  // Here the sum runs over keys, so a unit holds one dimension of kDepth keys, and each dimension has a scale.
  NOINLINE void pack_values(const T* const* rows, int padded) {
    constexpr int kWidth = 4;  // vectors at once
    const int dim = view_.dim();
    uint32_t* const units = values_;
    for (int start = 0; start < dim; start += kWidth * kLanes) {
      const auto part_of = [=](int key, int v) {
        const int at = start + v * kLanes;
        return load(rows[key] + at, Dim ? kLanes : dim - at);
      };
      Floats squares[kWidth] = {}, inverse[kWidth];
      for (int key = 0; Dot::kScaled && key < padded; ++key) {
        UNROLL for (int v = 0; v < kWidth; ++v) squares[v] += part_of(key, v) * part_of(key, v);
      }
      UNROLL for (int v = 0; v < kWidth; ++v) {
        const Floats scale = Dot::kScaled ? root(squares[v]) / kValueLength + kTinyScale : splat(1);
        store(value_scales_ + start + v * kLanes, scale);
        inverse[v] = 1 / scale;
      }
      for (int key = 0; key < padded; key += Dot::kDepth) {
        Bits encoded[kWidth];
        UNROLL for (int v = 0; v < kWidth; ++v) {
          Floats parts[Dot::kDepth];
          UNROLL for (int part = 0; part < Dot::kDepth; ++part) parts[part] = part_of(key + part, v) * inverse[v];
          encoded[v] = Dot::encode(parts);
        }
        UNROLL for (int v = 0; v < kWidth; ++v) {
          write(units + key / Dot::kDepth * padded_dim() + start + v * kLanes, encoded[v]);
        }
      }
    }
  }

  template <int Vectors> void attend_block(int panel, int first, int count) {
    Floats fade[Vectors], gain[Vectors];
    if (first + round_up(count, kTileRows) <= view_.visible(panel * kPanelWidth)) {
      score_and_weigh<Vectors, false>(panel, first, count, fade, gain);
    } else {
      score_and_weigh<Vectors, true>(panel, first, count, fade, gain);
    }
    Sum(*const sums)[2] = reinterpret_cast<Sum(*)[2]>(products_);
    const int dim = view_.dim();
    for (int at = 0; at < dim; at += kTileRows) {
      with_count<kTileRows / 2>((dim - at) / 2, [&](auto pairs) {
        multiply_values<2 * decltype(pairs)::value, Vectors>(at, count, sums + at);
      });
    }
    Floats* const outputs = outputs_ + panel * padded_dim() * 2;
    const float* const scales = value_scales_;
    for (int at = 0; at < dim; ++at) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats added = Dot::total(sums[at][v]) * (Dot::kScaled ? gain[v] * scales[at] : gain[v]);
        outputs[at * 2 + v] = outputs[at * 2 + v] * fade[v] + added;
      }
    }
  }

  // Weights are relative to the block's own best score, so that a faint block keeps its precision. The
  // block's result then counts `gain` times, and what came before it `fade` times.
  template <int Vectors, bool Masked>
  INLINE void score_and_weigh(int panel, int first, int count, Floats* fade, Floats* gain) {
    Sum best[Vectors];
    score<Vectors, Masked>(panel, first, count, best);
    for (int v = 0; v < Vectors; ++v) {
      Lanes& lanes = lanes_[panel * 2 + v];
      const Floats scale = lanes.scale * key_scale_;
      const Floats most = lanes.visible > first ? Dot::total(best[v]) * scale - kFullWeight : splat(kHiddenScore);
      const Floats sum = weigh<Masked>(v, count, scale, most, lanes.visible - first);
      const Floats raised = max(lanes.most, most);
      fade[v] = exp2(lanes.most - raised);
      gain[v] = exp2(most - raised);
      lanes.sum = lanes.sum * fade[v] + sum * gain[v];
      lanes.most = raised;
    }
  }

  template <int Vectors, bool Masked> NOINLINE void score(int panel, int first, int count, Sum* best) {
    const Lanes* const lanes = lanes_ + panel * 2;
    const int prefetch_end = first + 2 * kBlock, prefetch_pace = ceil_div(kTileRows, panels_);
    UNROLL for (int v = 0; v < Vectors; ++v) best[v] = Sum{} + Dot::kLowest;
    for (int key = 0; key < count; key += kTileRows) {
      const int end = min(prefetch_end, prefetched_ + prefetch_pace);
      while (prefetched_ < end) view_.prefetch(prefetched_++);
      Sums<Dot, kTileRows, Vectors> sums;
      sums.multiply(keys_ + key * dim_vectors(), queries_ + panel * panel_size(), dim_vectors());
      Sum* const scores = products_ + key * 2;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        UNROLL for (int row = 0; row < kTileRows; ++row) scores[row * 2 + v] = sums.at[row][v];
      }
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Sum most = best[v];
        UNROLL for (int row = 0; row < kTileRows; ++row) {
          const Sum raised = max(most, sums.at[row][v]);
          most = Masked ? (lanes[v].visible > first + key + row ? raised : most) : raised;
        }
        best[v] = most;
      }
    }
  }

  template <bool Masked>
  NOINLINE Floats weigh(int vector, int count, Floats scale, Floats most, Ints visible) {
    constexpr int kAtOnce = kTileRows;  // the polynomial's latency needs several under way
    const Sum* const scores = products_ + vector;
    Stored* const weights = weights_ + vector * kLanes;
    Floats sums[3] = {};
    for (int key = 0; key < count; key += kAtOnce) {
      Floats parts[kAtOnce];
      UNROLL for (int at = 0; at < kAtOnce; ++at) {
        parts[at] = exp2<Dot::kDepth == 2>(Dot::total(scores[(key + at) * 2]) * scale - most);
        if constexpr (Masked) parts[at] = visible > key + at ? parts[at] : Floats{};
        sums[at % 3] += parts[at];
      }
      UNROLL for (int at = 0; at < kAtOnce; at += Dot::kDepth) {
        Dot::store_units(weights + (key + at) / Dot::kDepth * kPanelWidth, Dot::encode(parts + at));
      }
    }
    return sums[0] + sums[1] + sums[2];
  }

  template <int Rows, int Vectors> NOINLINE void multiply_values(int at, int count, Sum (*result)[2]) const {
    constexpr int kUnits = kTileRows / Dot::kDepth;
    Sums<Dot, Rows, Vectors> sums;
    const uint32_t* values = values_ + at;
    const Stored* weights = weights_;
    const Stored* const end = weights + ceil_div(count, kTileRows) * kUnits * kPanelWidth;
    NO_UNROLL for (; weights < end; weights += kUnits * kPanelWidth, values += kUnits * padded_dim()) {
      UNROLL for (int unit = 0; unit < kUnits; ++unit) {
        sums.template add<1>(values + unit * padded_dim(), weights + unit * kPanelWidth);
      }
    }
    sums.copy_to(result);
  }

  NOINLINE void finish(int query) const {
    const Lanes& lanes = lanes_[query / kLanes];
    const float sum = lanes.sum[query % kLanes], inverse = sum == 0 ? 0 : 1 / sum;
    const float* column = reinterpret_cast<const float*>(outputs_ + query / kPanelWidth * padded_dim() * 2) + query % kPanelWidth;
    float* result = view_.result(query, lanes.most[query % kLanes], sum);
    for (int at = 0; at < view_.dim(); ++at) result[at] = column[at * kPanelWidth] * inverse;
  }

  const TaskView<T, Dim> view_;
  const int panels_ = ceil_div(view_.queries, kPanelWidth);
  Stored *queries_, *weights_;
  Lanes* lanes_;     // for each vector of queries
  Floats* outputs_;  // [panel, dim, 2]
  Sum* products_;    // a block's scores, [key, 2], and then its result, [dim, 2]
  Bits* keys_;
  uint32_t* values_;  // [unit, dim]
  float* value_scales_;
  float key_scale_ = 1;
  int prefetched_ = 0;  // keys
};

}  // namespace
}  // namespace trunkline
