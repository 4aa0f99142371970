// Queries' results over some of their keys, and the merging of those results in the order of order.h.
#pragma once

#include "attention/batch.h"

namespace trunkline {
namespace {

class ResultTree {
 public:
  ResultTree(int queries, int dim) : queries_(queries), vectors_(head_vectors(dim)) {}

  void lay_out(Arena& arena, int most_depth) {
    values_ = arena.take<Floats>(size_t(most_depth) * queries_ * vectors_);
    mosts_ = arena.take<float>(most_depth * queries_ + kLanes);
    totals_ = arena.take<float>(most_depth * queries_ + kLanes);
  }

  // Makes way for the results of the keys from `start` up to `next`, which every query must then be given.
  void open(int start, int next) {
    top_ = order_.depth();
    merges_ = order_.push(start, next);
  }

  // `weighted(query, first, v)` is vector `first + v` of the values' weighted sum, in pair order, for a query that is
  // counted from the first of `queries`.
  template <class Weighted> INLINE void add(Range queries, const Softmaxes& softmaxes, Weighted weighted) {
    Shares shares[MergeOrder::kMostDepth];
    merge_softmaxes(queries, softmaxes, shares);
    const int vectors = vectors_, merges = merges_;
    const size_t level_size = size_t(queries_) * vectors;
    Floats* top = values_ + top_ * level_size + queries.first * vectors;
    for (int query = 0; query < queries.size(); ++query, top += vectors) {
      for_each_run(vectors, [&](int first, auto count) INLINED {
        Floats sums[count.value], *level = top + first;
        UNROLL for (int v = 0; v < count.value; ++v) sums[v] = weighted(query, first, v);
        NO_UNROLL for (int merge = 0; merge < merges; ++merge) {
          const Floats earlier = splat(shares[merge].earlier[query]), later = splat(shares[merge].later[query]);
          level -= level_size;
          UNROLL for (int v = 0; v < count.value; ++v) sums[v] = fma(level[v], earlier, sums[v] * later);
        }
        UNROLL for (int v = 0; v < count.value; ++v) level[v] = sums[v];
      });
    }
  }

  NOINLINE void add_no_keys(Range queries) {
    Softmaxes none;
    for (float& most : none.most) most = kNoScore;
    add(queries, none, [](int, int, int) { return Floats{}; });
  }

  // These two are for after the last results. A sink joins only here, so it counts once however many were merged.
  template <class T> INLINE void write_average(T*, const Attention& job, int query, int head, float* to) const {
    const float sunk = job.sinks ? __builtin_exp2f(job.sinks[head] * kLog2E - mosts_[query]) : 0;
    const int dim = job.heads.dim;
    from_pair_order<T>(values_ + query * vectors_, 1 / (totals_[query] + sunk), dim, to);
    if constexpr (kIsInt8<T>) {
      from_stored_basis(to, job.pool.value_channel_scales + head / job.heads.group() * dim, dim);
    }
  }

  INLINE void write_partial(int query, float* to) const {
    to[0] = mosts_[query], to[1] = totals_[query];
    for (int v = 0; v < vectors_; ++v) store(to + kPartialHeader + v * kLanes, values_[query * vectors_ + v]);
  }

 private:
  // What each side of a merge is multiplied by.
  struct Shares {
    float earlier[kBatchLanes], later[kBatchLanes];
  };

  NOINLINE void merge_softmaxes(Range queries, const Softmaxes& softmaxes, Shares* shares) {
    for (int first = 0; first < queries.size(); first += kLanes) {
      Floats most = load(softmaxes.most + first), total = load(softmaxes.total_weight + first);
      int place = top_ * queries_ + queries.first + first;
      for (int merge = 0; merge < merges_; ++merge) {
        place -= queries_;
        const Floats earlier_most = load(mosts_ + place), rise = most - earlier_most, fade = exp2(-magnitude(rise));
        const Floats earlier = rise > 0 ? fade : splat(1), later = rise > 0 ? splat(1) : fade;
        store(shares[merge].earlier + first, earlier);
        store(shares[merge].later + first, later);
        total = fma(load(totals_ + place), earlier, total * later);
        most = max(earlier_most, most);
      }
      const Ints is_used = lane_numbers() < queries.size() - first;
      store(mosts_ + place, is_used ? most : load(mosts_ + place));
      store(totals_ + place, is_used ? total : load(totals_ + place));
    }
  }

  const int queries_, vectors_;
  MergeOrder order_;
  int top_, merges_;
  // The results that wait to be merged, [depth, query].
  Floats* values_;
  float *mosts_, *totals_;
};

// Gives a row its result from those of several tasks, which are in order of position.
void merge(const Attention& job, int row, const Part* parts, int count) {
  const int heads = job.heads.query, dim = job.heads.dim, size = partial_size(dim);
  for (int first = 0; first < heads; first += kBatchQueries) {
    const int queries = min(kBatchQueries, heads - first);
    ResultTree tree(queries, dim);
    lay_out_scratch(Scope::task, [&](Arena& arena) { tree.lay_out(arena, min(count, MergeOrder::kMostDepth)); });
    for (const Part* part = parts; part < parts + count; ++part) {
      const float* const partials = job.parts + (size_t(part->index) * heads + first) * size;
      Softmaxes softmaxes;
      for (int query = 0; query < queries; ++query) {
        softmaxes.most[query] = partials[query * size];
        softmaxes.total_weight[query] = partials[query * size + 1];
      }
      tree.open(part->position, part + 1 < parts + count ? part[1].position : kEndPosition);
      tree.add({0, queries}, softmaxes, [=](int query, int start, int v) {
        return load(partials + query * size + kPartialHeader + (start + v) * kLanes);
      });
    }
    for (int query = 0; query < queries; ++query) {
      float* const to = job.output + (size_t(row) * heads + first + query) * dim;
      with_pool_type(job.pool, [&](auto* type) { tree.write_average(type, job, query, first + query, to); });
    }
  }
}

}  // namespace
}  // namespace trunkline
