// Attends a batch of queries to one block in float32.
//
// Every sum runs in the order of a head's elements, or of the block's keys, and a key that a query does not see adds
// exactly zero. So nothing that is computed for a query depends on the others in its batch.
#pragma once

#include "attention/direct.h"
#include "attention/packed.h"
#include "attention/results.h"

namespace trunkline {
namespace {

template <class T> class FloatAttention {
  using Dot = FloatDot<float>;
  static constexpr bool kCoarse = __is_same(T, Bfloat16) || kIsInt8<T>;  // whose own rounding is far coarser

 public:
  FloatAttention(const KvBlock<T>& block, Prefetcher& ahead, ResultTree& results)
      : block_(block), ahead_(ahead), results_(results), packed_(block, ahead) {}

  void lay_out(Arena& arena, bool has_more_batches) {
    rows_ = arena.take<ForBatch<Floats>>(vectors_);
    scores_ = arena.take<ForBatch<Floats>>(2 * kKeyPanels);
    packed_.lay_out(arena, has_more_batches);
  }

  void open_block() { packed_.clear(); }

  // `seen` are the block's keys that each query sees, which move on from query to query. Null if all see all.
  NOINLINE void attend(const QueryBatch& batch, const Range* seen) {
    const int count = batch.size();
    Range panels{0, kKeyPanels};
    if (seen) panels = {seen[0].first / kPanelWidth, ceil_div(seen[count - 1].end, kPanelWidth)};
    for (int query = 0, vectors = vectors_; query < count; ++query) {
      const Floats* const head = batch.heads + query * vectors;
      for_each_run(vectors, [&, rows = rows_](int first, auto run) INLINED {
        UNROLL for (int v = 0; v < run.value; ++v) (rows + first)[v][query] = (head + first)[v];
      });
    }
    packed_.multiply_keys({count, panels, as_units(rows_), nullptr, scores_});
    if constexpr (kIsInt8<T>) scale_by_key(block_.key_scales, count, panels);
    if (seen) hide_unseen(seen, count, panels);
    weigh(count, panels);
    if constexpr (kIsInt8<T>) scale_by_key(block_.value_scales, count, panels);
    const BatchProduct<Dot> product{count, panels, as_units(scores_), nullptr, rows_};
    const bool is_direct = count <= kMostDirectQueries;
    is_direct ? multiply_values_directly(product, block_.values, ahead_) : packed_.multiply_values(product);
    const auto weighted = [sums = rows_](int query, int first, int v) { return (sums + first)[v][query]; };
    results_.add(batch.queries, softmaxes_, weighted);
  }

 private:
  static const ForBatch<Bits>* as_units(const ForBatch<Floats>* rows) {
    return reinterpret_cast<const ForBatch<Bits>*>(rows);
  }

  NOINLINE void scale_by_key(const float* scales, int count, Range panels) const {
    for (int v = 2 * panels.first; v < 2 * panels.end; ++v) {
      const Floats factors = load(scales + v * kLanes);
      Floats* const scores = scores_[v];
      for (int query = 0; query < count; ++query) scores[query] *= factors;
    }
  }

  NOINLINE void hide_unseen(const Range* seen, int count, Range panels) const {
    for (int v = 2 * panels.first; v < 2 * panels.end; ++v) {
      if (seen[count - 1].first <= v * kLanes && (v + 1) * kLanes <= seen[0].end) continue;
      const Ints keys = lane_numbers() + v * kLanes;
      Floats* const scores = scores_[v];
      for (int query = 0; query < count; ++query) {
        const Ints is_seen = (keys >= seen[query].first) & (keys < seen[query].end);
        scores[query] = is_seen ? scores[query] : splat(-__builtin_inff());
      }
    }
  }

  // Turns scores into weights.
  NOINLINE void weigh(int count, Range panels) {
    ForBatch<Floats>*const first = scores_ + 2 * panels.first, *const end = scores_ + 2 * panels.end;
    for (int query = 0; query < count; ++query) {
      Floats best[2] = {splat(kNoScore), splat(kNoScore)};
      for (ForBatch<Floats>* pair = first; pair < end; pair += 2) {
        UNROLL for (int v = 0; v < 2; ++v) best[v] = max(best[v], pair[v][query]);
      }
      lanes_[query] = max(best[0], best[1]);
    }
    for (int query = 0; query < count; query += kLanes) store(softmaxes_.most + query, lane_maxes(lanes_ + query));
    for (int query = 0; query < count; ++query) {
      const Floats most = splat(softmaxes_.most[query]);
      Floats totals[2] = {};
      for (ForBatch<Floats>* pair = first; pair < end; pair += 2) {
        UNROLL for (int v = 0; v < 2; ++v) totals[v] += pair[v][query] = exp2<kCoarse>(pair[v][query] - most);
      }
      lanes_[query] = totals[0] + totals[1];
    }
    for (int query = 0; query < count; query += kLanes) {
      store(softmaxes_.total_weight + query, lane_sums(lanes_ + query));
    }
  }

  const KvBlock<T>& block_;
  Prefetcher& ahead_;
  ResultTree& results_;
  PackedBlock<T, Dot> packed_;
  const int vectors_ = block_.keys.vectors;
  ForBatch<Floats>* rows_;    // the queries, and then the weighted sums of values
  ForBatch<Floats>* scores_;  // and then the weights
  Softmaxes softmaxes_;
  Floats lanes_[kBatchLanes] = {};  // each query's, on their way to a sum or a maximum
};

}  // namespace
}  // namespace trunkline
