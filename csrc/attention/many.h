// Attention for many queries, as in a prefill or on a shared prefix. Arithmetic bounds it, so each block
// of keys and values is repacked once, and queries lie in the vector lanes: the softmax then needs no
// shuffle, and both products are the matmul's own inner loop.
#pragma once

#include "attention/block.h"
#include "threads.h"

namespace trunkline {
namespace {

template <class T, int Dim> class ManyQueries {
  using Dot = typename Arithmetic<T>::Attention;
  using Stored = typename Dot::Stored;
  using Sum = typename Dot::Sum;
  static constexpr int kTileRows = Dot::kRows;

 public:
  explicit ManyQueries(const TaskView<T, Dim>& view) : view_(view) {
    lay_out_scratch(Scope::task, [this](Arena& arena) { lay_out(arena); });
    memset(queries_, 0, panels_ * panel_size() * sizeof(Stored));
    memset(outputs_, 0, panels_ * 2 * block_.padded_dim() * sizeof(Floats));
    for (int v = 0; v < 2 * panels_; ++v) lanes_[v] = {Floats{}, splat(kHiddenScore), Floats{}, Ints{}, Ints{}, Bits{}};
    for (int query = 0; query < view_.queries; ++query) {
      lanes_[query / kLanes].passed[query % kLanes] = view_.passed(query);
      lanes_[query / kLanes].visible[query % kLanes] = view_.visible(query);
    }
  }

  void run() {
    const int keys = view_.task.keys;
    for (int first = 0; first < keys; first += kBlock) {
      const int count = min(kBlock, keys - first);
      prefetched_ = first + kBlock;
      block_.pack(first, count);
      if (first == 0 || block_.rescaled) pack_queries();
      for (int panel = 0; panel < panels_; ++panel) {
        const int end = min(view_.queries, (panel + 1) * kPanelWidth);
        const int visible = min(count, view_.visible(end - 1) - first);
        if (visible <= 0 || view_.passed(panel * kPanelWidth) >= first + count) continue;
        const bool masked = view_.passed(end - 1) > first ||
                            view_.visible(panel * kPanelWidth) < first + round_up(visible, kTileRows);
        if (end - panel * kPanelWidth > kLanes) {
          attend_block<2>(panel, first, visible, masked);
        } else {
          attend_block<1>(panel, first, visible, masked);
        }
      }
    }
    for (int query = 0; query < view_.queries; ++query) finish(query);
  }

 private:
  static constexpr int kBlock = PackedBlock<T, Dim>::kKeys;
  // A block's weights, each at most 2^kFullWeight, have a length of at most 12 times that. Times
  // the values' length, with room for rounding, that is under 2^31.
  static constexpr float kFullWeight = Dot::kScaled ? 13.375f : 0;
  // A score's rounding error is up to 2^14 of its steps. Past this it could change a weight by over 4%.
  static constexpr float kCoarsestScoreStep = 0x1p-18f;

  struct Lanes {
    Floats scale, most, sum;
    Ints passed, visible;
    Bits excess;

    INLINE Ints see_any(int first, int count = 1) const { return (passed < first + count) & (visible > first); }
  };

  INLINE int panel_size() const { return block_.dim_vectors() * kLanes * kPanelWidth; }

  void lay_out(Arena& arena) {
    queries_ = arena.take<Stored>(panels_ * panel_size());
    lanes_ = arena.take<Lanes>(panels_ * 2);
    outputs_ = arena.take<Floats>(panels_ * 2 * block_.padded_dim());
    block_.lay_out(arena);
    products_ = arena.take<Sum>(max(kBlock, block_.padded_dim()) * 2);
    weights_ = arena.take<Stored>(kBlock / Dot::kDepth * kPanelWidth);
    one_head_ = arena.take<Floats>(block_.padded_dim());
  }

  NOINLINE void pack_queries() {
    const int dim = view_.dim();
    for (int query = 0; query < view_.queries; ++query) {
      view_.prefetch_head(view_.query(query + kLanes));
      const float* head = view_.query(query);
      if constexpr (Dot::kScaled) {
        for (int at = 0; at < dim; at += kLanes) {
          one_head_[at / kLanes] = load(head + at, dim - at) * load(block_.channel_scales + at);
        }
        head = reinterpret_cast<const float*>(one_head_);
      }
      Stored* column = queries_ + query / kPanelWidth * panel_size() + query % kPanelWidth;
      Lanes& lanes = lanes_[query / kLanes];
      const Encoding encoding = encode_column<Dot>(head, dim, kLargestElement, column);
      lanes.scale[query % kLanes] = encoding.scale * view_.score_scale;
      lanes.excess[query % kLanes] = encoding.excess;
    }
  }

  // The queries for which this block is beyond integers: its keys or values hold outliers, or a score is huge.
  INLINE Ints needs_floats(const Lanes& lanes) const {
    if constexpr (!Dot::kScaled) return Ints{};
    return block_.uneven_values ? ~Ints{} : lanes.scale * block_.key_scale > kCoarsestScoreStep;
  }

  // A few times slower than the integers, and as exact as the kernel for few queries.
  NOINLINE void attend_in_floats(int vector, int first, int count) {
    Lanes& lanes = lanes_[vector];
    const Ints chosen = needs_floats(lanes) & lanes.see_any(first, count);
    const int dim = view_.dim();
    Floats scores[kBlock], most = lanes.most;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* const query = view_.query(min(vector * kLanes + lane, view_.queries - 1));
      for (int at = 0; at < dim; ++at) one_head_[at][lane] = query[at] * view_.score_scale;
    }
    for (int key = 0; key < count; ++key) {
      Floats sums[4] = {};
      for_each_element(view_.key(first + key), [&](int at, float x) { sums[at % 4] += one_head_[at] * x; });
      scores[key] = lanes.see_any(first + key) ? sums[0] + sums[1] + (sums[2] + sums[3]) : splat(kHiddenScore);
      most = chosen ? max(most, scores[key]) : most;
    }
    const Floats fade = exp2(lanes.most - most);
    lanes.most = most;
    lanes.sum *= fade;
    memset(one_head_, 0, block_.padded_dim() * sizeof(Floats));
    for (int key = 0; key < count; ++key) {
      const Floats weight = chosen ? exp2(scores[key] - most) : Floats{};
      lanes.sum += weight;
      for_each_element(view_.value(first + key), [&](int at, float x) { one_head_[at] += weight * x; });
    }
    Floats* const outputs = outputs_ + vector / 2 * block_.padded_dim() * 2 + vector % 2;
    for (int at = 0; at < dim; ++at) outputs[at * 2] = outputs[at * 2] * fade + one_head_[at];
  }

  template <class Body> INLINE void for_each_element(const T* row, Body body) const {
    for (int start = 0; start < view_.dim(); start += kLanes) {
      const Floats part = load(row + start, view_.dim() - start);
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        if (Dim || start + lane < view_.dim()) body(start + lane, part[lane]);
      }
    }
  }

  // Keys to prefetch in each of a product's steps. Both products take a share, since memory would stall a burst.
  INLINE int prefetch_pace(int steps) const { return ceil_div(kBlock, 2 * steps * panels_); }
  INLINE void prefetch_next_block(int first, int keys) {
    for (const int end = min(first + 2 * kBlock, prefetched_ + keys); prefetched_ < end;) view_.prefetch(prefetched_++);
  }

  template <int Vectors> void attend_block(int panel, int first, int count, bool masked) {
    Floats fade[Vectors], gain[Vectors];
    if (masked) {
      score_and_weigh<Vectors, true>(panel, first, count, fade, gain);
    } else {
      score_and_weigh<Vectors, false>(panel, first, count, fade, gain);
    }
    block_.sum_value_excesses(round_up(count, kTileRows));
    Sum(*const sums)[2] = reinterpret_cast<Sum(*)[2]>(products_);
    const int dim = view_.dim(), pace = prefetch_pace(ceil_div(dim, kTileRows));
    for (int at = 0; at < dim; at += kTileRows) {
      prefetch_next_block(first, pace);
      with_count<kTileRows / 2>((dim - at) / 2, [&](auto pairs) {
        multiply_values<2 * decltype(pairs)::value, Vectors>(at, count, sums + at);
      });
    }
    Floats* const outputs = outputs_ + panel * block_.padded_dim() * 2;
    const float* const scales = block_.value_scales;
    const uint32_t* const excesses = block_.value_excesses;
    const Bits weight_excesses[2] = {weight_excesses_[0], weight_excesses_[1]};
    for (int at = 0; at < dim; ++at) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Sum exact = Dot::kScaled ? Sum(Bits(sums[at][v]) - weight_excesses[v] - excesses[at]) : sums[at][v];
        const Floats added = Dot::total(exact) * (Dot::kScaled ? gain[v] * scales[at] : gain[v]);
        outputs[at * 2 + v] = outputs[at * 2 + v] * fade[v] + added;
      }
    }
    if constexpr (Dot::kScaled) {
      for (int v = panel * 2; v < panel * 2 + Vectors; ++v) {
        if (any(needs_floats(lanes_[v]))) attend_in_floats(v, first, count);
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
      const Floats scale = lanes.scale * block_.key_scale;
      const Floats most =
          lanes.see_any(first, count) ? Dot::total(best[v]) * scale - kFullWeight : splat(kHiddenScore);
      const Ints left_out = needs_floats(lanes);
      const Floats sum = left_out ? Floats{} : weigh<Masked>(v, first, count, scale, most, lanes);
      const Floats raised = left_out ? lanes.most : max(lanes.most, most);
      fade[v] = exp2(lanes.most - raised);
      gain[v] = left_out ? Floats{} : exp2(most - raised);
      lanes.sum = lanes.sum * fade[v] + sum * gain[v];
      lanes.most = raised;
    }
  }

  template <int Vectors, bool Masked> NOINLINE void score(int panel, int first, int count, Sum* best) {
    const Lanes* const lanes = lanes_ + panel * 2;
    const int pace = prefetch_pace(kBlock / kTileRows);
    UNROLL for (int v = 0; v < Vectors; ++v) best[v] = Sum{} + Dot::kLowest;
    for (int key = 0; key < count; key += kTileRows) {
      prefetch_next_block(first, pace);
      Sums<Dot, kTileRows, Vectors> sums;
      UNROLL for (int row = 0; row < (Dot::kScaled ? kTileRows : 0); ++row) {
        const uint32_t excess = block_.key_excesses[key + row];
        UNROLL for (int v = 0; v < Vectors; ++v) sums.at[row][v] = Sum(-lanes[v].excess - excess);
      }
      sums.multiply(block_.keys + key * block_.dim_vectors(), queries_ + panel * panel_size(), block_.dim_vectors());
      Sum* const scores = products_ + key * 2;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        UNROLL for (int row = 0; row < kTileRows; ++row) scores[row * 2 + v] = sums.at[row][v];
      }
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Sum most = best[v];
        UNROLL for (int row = 0; row < kTileRows; ++row) {
          const Sum raised = max(most, sums.at[row][v]);
          most = Masked ? (lanes[v].see_any(first + key + row) ? raised : most) : raised;
        }
        best[v] = most;
      }
    }
  }

  template <bool Masked>
  NOINLINE Floats weigh(int vector, int first, int count, Floats scale, Floats most, const Lanes& lanes) {
    constexpr int kAtOnce = kTileRows;  // the polynomial's latency needs several under way
    const Sum* const scores = products_ + vector;
    Stored* weights = weights_ + vector * kLanes;
    Floats sums[2] = {};
    Bits excess{};
    for (int key = 0; key < count; key += kAtOnce) {
      Floats parts[kAtOnce];
      UNROLL for (int at = 0; at < kAtOnce; ++at) {
        parts[at] = exp2<Dot::kDepth == 2>(Dot::total(scores[(key + at) * 2]) * scale - most);
        if constexpr (Masked) parts[at] = lanes.see_any(first + key + at) ? parts[at] : Floats{};
        sums[at % 2] += parts[at];
      }
      Bits units[kAtOnce / Dot::kDepth];
      UNROLL for (int unit = 0; unit < kAtOnce / Dot::kDepth; ++unit, weights += kPanelWidth) {
        Dot::store_units(weights, units[unit] = Dot::encode(parts + unit * Dot::kDepth));
        if constexpr (Dot::kScaled) excess += unit % 2 ? Dot::excess(units[unit - 1], units[unit]) : Bits{};
      }
    }
    weight_excesses_[vector] = excess;
    return sums[0] + sums[1];
  }

  template <int Rows, int Vectors> NOINLINE void multiply_values(int at, int count, Sum (*result)[2]) const {
    constexpr int kUnits = kTileRows / Dot::kDepth;
    Sums<Dot, Rows, Vectors> sums;
    const uint32_t* values = block_.values + at;
    const Stored* weights = weights_;
    const Stored* const end = weights + ceil_div(count, kTileRows) * kUnits * kPanelWidth;
    NO_UNROLL for (; weights < end; weights += kUnits * kPanelWidth, values += kUnits * block_.padded_dim()) {
      UNROLL for (int unit = 0; unit < kUnits; unit += Dot::kStep) {
        sums.add([=](int step, int row) { return values + (unit + step) * block_.padded_dim() + row; },
                 [&](int step, int v) { return sums.load_units(weights + (unit + step) * kPanelWidth, v); });
      }
    }
    sums.copy_to(result);
  }

  NOINLINE void finish(int query) const {
    view_.prefetch_head(view_.place_of_result(query + kLanes));
    const Lanes& lanes = lanes_[query / kLanes];
    const float sum = lanes.sum[query % kLanes], inverse = sum == 0 ? 0 : 1 / sum;
    const float* column =
        reinterpret_cast<const float*>(outputs_ + query / kPanelWidth * block_.padded_dim() * 2) + query % kPanelWidth;
    float* result = view_.result(query, lanes.most[query % kLanes], sum);
    for (int at = 0; at < view_.dim(); ++at) result[at] = column[at * kPanelWidth] * inverse;
  }

  const TaskView<T, Dim> view_;
  PackedBlock<T, Dim> block_{view_};
  const int panels_ = ceil_div(view_.queries, kPanelWidth);
  Stored *queries_, *weights_;
  Lanes* lanes_;     // for each vector of queries
  Floats* outputs_;  // [panel, dim, 2]
  Sum* products_;    // a block's scores, [key, 2], and then its result, [dim, 2]
  Floats* one_head_;  // room for a head, or for a vector of them
  Bits weight_excesses_[2] = {};
  int prefetched_ = 0;  // keys
};

}  // namespace
}  // namespace trunkline
