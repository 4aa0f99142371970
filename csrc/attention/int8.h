// Attends a batch of queries to a whole block of int8 keys and values, in 16-bit integers.
//
// The codes are multiplied as they are. A key's scale is applied to its score, and a value's to its weight, so a
// massive token costs the others nothing. As in integers.h, nothing for a query depends on the others in its batch.
#pragma once

#include "attention/direct.h"
#include "attention/fixed_point.h"
#include "attention/packed.h"
#include "attention/results.h"

namespace trunkline {
namespace {

class Int8Attention {
  using Dot = Int16Dot;

 public:
  Int8Attention(const KvBlock<int8_t>& block, Prefetcher& ahead, ResultTree& results)
      : block_(block), ahead_(ahead), results_(results), packed_(block, ahead) {}

  void lay_out(Arena& arena, bool has_more_batches) {
    sums_ = arena.take<ForBatch<Ints>>(max(vectors_, kKeyVectors));
    rows_ = arena.take<ForBatch<Bits>>(max(vectors_ / 2, kKeyPanels));
    packed_.lay_out(arena, has_more_batches);
  }

  void open_block() {
    packed_.clear();
    block_fits_ = all_finite(block_.key_scales, kBlockKeys) && all_finite(block_.value_scales, kBlockKeys);
  }

  // Returns a bit for each query that is beyond integers. If there is one, no query has been attended.
  NOINLINE uint32_t attend(const QueryBatch& batch) {
    const int count = batch.size();
    const uint32_t all = (1u << count) - 1;
    const bool is_direct = count <= kMostDirectQueries;
    if (!block_fits_) return all;
    if (const uint32_t unfit = measure_queries(batch) & all) return unfit;
    encode_queries(batch);

    const BatchProduct<Dot> product{count, {0, kKeyPanels}, rows_, excesses_, sums_};
    is_direct ? multiply_keys_directly(product, block_.keys, ahead_) : packed_.multiply_keys(product);
    scale_scores(count);
    weigh(count, batch.heads + count * vectors_);
    encode_weights(count);
    is_direct ? multiply_values_directly(product, block_.values, ahead_) : packed_.multiply_values(product);
    add_results(batch);
    return 0;
  }

 private:
  static constexpr int kKeyVectors = 2 * kKeyPanels;
  // A query's length, and the largest weight. Winograd's identity adds a code to either, in 16 bits.
  static constexpr float kLargestInteger = 32000;
  static constexpr float kLeastSquares = 0x1p-100f, kMostSquares = 0x1p100f, kLeastWeight = 0x1p-110f;

  INLINE ForBatch<Floats>* scores() const { return reinterpret_cast<ForBatch<Floats>*>(sums_); }

  // Returns a bit for each query whose length is out of range, or NaN.
  INLINE uint32_t measure_queries(const QueryBatch& batch) {
    const int vectors = vectors_, count = batch.size();
    for (int query = 0; query < count; ++query) {
      const Floats* const head = batch.heads + query * vectors;
      Floats squares[2] = {};
      for_each_run(vectors, [&](int first, auto run) INLINED {
        UNROLL for (int v = 0; v < run.value; ++v) {
          squares[v % 2] = fma((head + first)[v], (head + first)[v], squares[v % 2]);
        }
      });
      lanes_[query] = squares[0] + squares[1];
    }
    uint32_t unfit = 0;
    for (int query = 0; query < count; query += kLanes) {
      const Floats squares = lane_sums(lanes_ + query), length = root(squares);
      unfit |= lane_bits(~((squares > kLeastSquares) & (squares < kMostSquares))) << query;
      store(query_scales_ + query, length * (1 / kLargestInteger));
      store(factors_ + query, kLargestInteger / length);
    }
    return unfit;
  }

  NOINLINE void encode_queries(const QueryBatch& batch) {
    ForBatch<Bits>* const rows = rows_;
    for (int query = 0, vectors = vectors_; query < batch.size(); ++query) {
      const Floats *const head = batch.heads + query * vectors, factor = splat(factors_[query]);
      const auto rounded = [=](int v) { return fma(head[v], factor, splat(kRounder)); };
      Bits excess{};
      for_each_run(vectors, [&](int first, auto run) INLINED {
        UNROLL for (int v = 0; v < run.value; v += 2) {
          const Bits units = Dot::pair_up(rounded(first + v), rounded(first + v + 1));
          excess += Dot::excess((rows + first / 2)[v / 2][query] = units);
        }
      });
      excess_lanes_[query] = Ints(excess);
    }
    sum_excesses(batch.size());
  }

  // Only the packed products use Winograd's identity, and so have an excess to take off.
  INLINE void sum_excesses(int count) {
    for (int query = 0; query < count && count > kMostDirectQueries; query += kLanes) {
      write(excesses_ + query, lane_sums(excess_lanes_ + query));
    }
  }

  // Gives the scores their keys' scales, but not yet their query's, and finds the best.
  NOINLINE void scale_scores(int count) {
    const ForBatch<Ints>* const sums = sums_;
    ForBatch<Floats>* const scaled = scores();
    const float* const key_scales = block_.key_scales;
    for (int query = 0; query < count; ++query) {
      Floats best[4];
      UNROLL for (int v = 0; v < kKeyVectors; ++v) {
        const Floats score = scaled[v][query] = Dot::total(sums[v][query]) * load(key_scales + v * kLanes);
        best[v % 4] = v < 4 ? score : max(best[v % 4], score);
      }
      lanes_[query] = max(max(best[0], best[1]), max(best[2], best[3]));
    }
    for (int query = 0; query < count; query += kLanes) {
      const Floats best = lane_maxes(lanes_ + query);
      store(bests_ + query, best);
      store(softmaxes_.most + query, best * load(query_scales_ + query));
    }
  }

  // Turns scores into weights, times their values' scales.
  NOINLINE void weigh(int count, const Floats* later_heads) {
    ForBatch<Floats>* const weights = scores();
    const float* const value_scales = block_.value_scales;
    for (int query = 0, vectors = vectors_; query < count; ++query) {
      for (int v = 0; v < vectors; v += 64 / sizeof(Floats)) __builtin_prefetch(later_heads + query * vectors + v);
      const Floats best = splat(bests_[query]), scale = splat(query_scales_[query]);
      Floats total{}, largest = splat(kLeastWeight);
      UNROLL for (int v = 0; v < kKeyVectors; ++v) {
        const Floats weight = exp2<true>((weights[v][query] - best) * scale);
        total += weight;
        largest = max(largest, weights[v][query] = weight * load(value_scales + v * kLanes));
      }
      lanes_[query] = total, largest_lanes_[query] = largest;
    }
    for (int query = 0; query < count; query += kLanes) {
      const Floats largest = lane_maxes(largest_lanes_ + query);
      store(softmaxes_.total_weight + query, lane_sums(lanes_ + query));
      store(weight_scales_ + query, largest * (1 / kLargestInteger));
      store(factors_ + query, kLargestInteger / largest);
    }
  }

  NOINLINE void encode_weights(int count) {
    const ForBatch<Floats>* const weights = scores();
    ForBatch<Bits>* const rows = rows_;
    for (int query = 0; query < count; ++query) {
      const Floats factor = splat(factors_[query]);
      const auto rounded = [=](int v) {
        return Bits(__builtin_convertvector(fma(weights[v][query], factor, splat(0.5f)), Ints));
      };
      Bits excess{};
      UNROLL for (int panel = 0; panel < kKeyPanels; ++panel) {
        excess += Dot::excess(rows[panel][query] = Bits(narrowed(rounded(2 * panel), rounded(2 * panel + 1))));
      }
      excess_lanes_[query] = Ints(excess);
    }
    sum_excesses(count);
  }

  NOINLINE void add_results(const QueryBatch& batch) {
    const ForBatch<Ints>* const sums = sums_;
    const float* const weight_scales = weight_scales_;
    results_.add(batch.queries, softmaxes_, [=](int query, int first, int v) {
      return Dot::total((sums + first)[v][query]) * weight_scales[query];
    });
  }

  const KvBlock<int8_t>& block_;
  Prefetcher& ahead_;
  ResultTree& results_;
  PackedBlock<int8_t, Dot> packed_;
  const int vectors_ = block_.keys.vectors;
  bool block_fits_;
  ForBatch<Bits>* rows_;  // the queries, and then the weights
  ForBatch<Ints>* sums_;  // the scores, and then the weighted sums of values
  // The rest is for each query.
  Softmaxes softmaxes_;
  float query_scales_[kBatchLanes], weight_scales_[kBatchLanes], bests_[kBatchLanes];
  float factors_[kBatchLanes];  // from floats to integers: the query's, and then the weights'
  uint32_t excesses_[kBatchLanes];
  // On their way to a sum or a maximum.
  Floats lanes_[kBatchLanes] = {}, largest_lanes_[kBatchLanes] = {};
  Ints excess_lanes_[kBatchLanes] = {};
};

}  // namespace
}  // namespace trunkline
