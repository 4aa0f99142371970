// Attends a batch of queries to a whole block of bfloat16 keys and values, in 16-bit integers.
//
// Sums of integers are exact, and each scale comes from one query and the block alone. So nothing that is computed
// for a query depends on the others in its batch.
#pragma once

#include "attention/direct.h"
#include "attention/fixed_point.h"
#include "attention/packed.h"
#include "attention/results.h"
#include "attention/scales.h"

namespace trunkline {
namespace {

class IntegerAttention {
  using Dot = Int16Dot;

 public:
  IntegerAttention(KvBlock<Bfloat16>& block, Prefetcher& ahead, ResultTree& results)
      : block_(block), ahead_(ahead), results_(results), packed_(block, ahead), block_scales_(block.keys.vectors) {}

  void lay_out(Arena& arena, bool has_more_batches) {
    sums_ = arena.take<ForBatch<Ints>>(max(vectors_, 2 * kKeyPanels));
    rows_ = arena.take<ForBatch<Bits>>(max(vectors_ / 2, kKeyPanels));
    block_scales_.lay_out(arena);
    packed_.lay_out(arena, has_more_batches);
  }

  void open_block() {
    packed_.clear();
    has_measured_keys_ = has_measured_values_ = false;
  }

  // Returns a bit for each query that is beyond integers: it meets an outlier, or its scores are huge. If there is
  // one, no query has been attended.
  NOINLINE uint32_t attend(const QueryBatch& batch) {
    const int count = batch.size();
    const uint32_t all = (1u << count) - 1;
    const bool is_direct = count <= kMostDirectQueries;
    if (!has_measured_keys_) block_fits_ = block_scales_.measure_keys(block_.keys, ahead_);
    has_measured_keys_ = true;
    if (!block_fits_) return all;
    if (const uint32_t unfit = scale_queries(batch) & all) return unfit;
    encode_queries(count);

    const BatchProduct<Dot> product{count, {0, kKeyPanels}, rows_, excesses_, sums_};
    is_direct ? multiply_keys_directly(product, block_.keys, ahead_) : packed_.multiply_keys(product);
    weigh(count, batch.heads + count * vectors_);
    limit_weights(count);

    // Only now, so that they are still in the L1 cache when they are multiplied.
    if (!has_measured_values_) block_fits_ = block_scales_.measure_values(block_.values, ahead_);
    has_measured_values_ = true;
    if (!block_fits_) return all;
    is_direct ? multiply_values_directly(product, block_.values, ahead_) : packed_.multiply_values(product);
    add_results(batch);
    return 0;
  }

 private:
  // A score's rounding error is about 2^14 times its scale, so a coarser scale could change a weight by over 4%.
  // A finer one would shift every bit out of a shortfall.
  static constexpr float kCoarsestScale = 0x1p-18f, kFinestScale = 0x1p-43f;
  static constexpr uint32_t kExponentBits = 0x7f800000, kExponentOne = 1 << 23;

  INLINE ForBatch<Floats>* scaled_queries() const { return reinterpret_cast<ForBatch<Floats>*>(sums_); }

  // A query takes on the keys' scales, and then gets a scale of its own, which is a power of two. Returns a bit for
  // each whose scale is too coarse.
  INLINE uint32_t scale_queries(const QueryBatch& batch) {
    const int vectors = vectors_, count = batch.size();
    const Floats* const key_scales = block_scales_.key_scales;
    ForBatch<Floats>* const scaled = scaled_queries();
    for (int query = 0; query < count; ++query) {
      const Floats* const head = batch.heads + query * vectors;
      Floats squares[2] = {};
      for_each_run(vectors, [&](int first, auto run) INLINED {
        UNROLL for (int v = 0; v < run.value; ++v) {
          const Floats part = (scaled + first)[v][query] = (head + first)[v] * (key_scales + first)[v];
          squares[v % 2] = fma(part, part, squares[v % 2]);
        }
      });
      squares_[query] = squares[0] + squares[1];
    }
    uint32_t unfit = 0;
    for (int query = 0; query < count; query += kLanes) {
      const Floats least = root(lane_sums(squares_ + query)) * (1 / kQueryLength);
      unfit |= lane_bits(~(least < kCoarsestScale)) << query;
      const Bits scales = (Bits(max(least, splat(kFinestScale))) & kExponentBits) + kExponentOne;
      write(score_scales_ + query, scales);
      write(shifts_ + query, 127 - scales / kExponentOne - kShortfallFractionBits);
    }
    return unfit;
  }

  NOINLINE void encode_queries(int count) {
    const ForBatch<Floats>* const scaled = scaled_queries();
    ForBatch<Bits>* const rows = rows_;
    for (int query = 0, vectors = vectors_; query < count; ++query) {
      const Floats rounder = splat(score_scales_[query]) * kRounder;
      Bits excess{};
      for_each_run(vectors, [&](int first, auto run) INLINED {
        UNROLL for (int v = 0; v < run.value; v += 2) {
          const Floats even = (scaled + first)[v][query], odd = (scaled + first)[v + 1][query];
          excess += Dot::excess((rows + first / 2)[v / 2][query] = Dot::pair_up(even + rounder, odd + rounder));
        }
      });
      lanes_[query] = Ints(excess);
    }
    sum_excesses(count);
  }

  // Only the packed products use Winograd's identity, and so have an excess to take off.
  INLINE void sum_excesses(int count) {
    for (int query = 0; query < count; query += kLanes) {
      write(excesses_ + query, count <= kMostDirectQueries ? Ints{} : lane_sums(lanes_ + query));
    }
  }

  // Turns scores into weights, which are relative to the block's own best so that a faint block keeps its precision.
  NOINLINE void weigh(int count, const Floats* later_heads) {
    constexpr int kAtOnce = 4;  // panels
    const ForBatch<Ints>* const scores = sums_;
    ForBatch<Bits>* const weights = rows_;
    for (int query = 0; query < count; ++query) {
      Ints best[2] = {scores[0][query], scores[1][query]};
      UNROLL for (int v = 2; v < 2 * kKeyPanels; ++v) best[v % 2] = max(best[v % 2], scores[v][query]);
      lanes_[query] = max(best[0], best[1]);
    }
    uint32_t bests[kBatchLanes];
    for (int query = 0; query < count; query += kLanes) {
      const Bits best = Bits(lane_maxes(lanes_ + query));
      write(bests + query, best);
      const Ints score = Ints(best - read<Bits>(excesses_ + query));
      store(softmaxes_.most + query, Dot::total(score) * load(score_scales_ + query));
    }
    for (int query = 0, vectors = vectors_; query < count; ++query) {
      for (int v = 0; v < vectors; v += 64 / sizeof(Floats)) __builtin_prefetch(later_heads + query * vectors + v);
      const Bits best = broadcast(bests + query), shift = broadcast(shifts_ + query);
      const auto shortfall = [&](int v) { return (best - Bits(scores[v][query])) >> shift; };
      Ints total{};
      UNROLL for (int first = 0; first < kKeyPanels; first += kAtOnce) {
        Words run[kAtOnce];
        UNROLL for (int at = 0; at < kAtOnce; ++at) {
          pin(run[at] = narrowed(shortfall(2 * (first + at)), shortfall(2 * (first + at) + 1)));
        }
        shortfalls_to_weights(run);
        UNROLL for (int at = 0; at < kAtOnce; ++at) {
          weights[first + at][query] = Bits(run[at]);
          if (at % 2) total = Dot::add_product(total, Bits(run[at - 1] + run[at]), Bits(Words{} + 1));
        }
      }
      lanes_[query] = total;
    }
    for (int query = 0; query < count; query += kLanes) {
      store(softmaxes_.total_weight + query, Dot::total(lane_sums(lanes_ + query)) * (1 / kFullWeight));
    }
  }

  // Many large weights would overflow the sums of values, so they are scaled down.
  NOINLINE void limit_weights(int count) {
    ForBatch<Bits>* const weights = rows_;
    uint32_t factors[kBatchLanes];
    for (int query = 0; query < count; query += kLanes) {
      const Floats share = kMostTotalWeight / kFullWeight / load(softmaxes_.total_weight + query);
      const Ints factor = __builtin_convertvector(min(share * 0x1p15f, splat(INT16_MAX)), Ints);
      write(factors + query, factor | factor << 16);
      store(weight_scales_ + query, 0x1p15f / kFullWeight / Dot::total(factor));
    }
    for (int query = 0; query < count; ++query) {
      const Words factor = Words(broadcast(factors + query));
      Bits excess{};
      UNROLL for (int panel = 0; panel < kKeyPanels; ++panel) {
        excess += Dot::excess(weights[panel][query] = Bits(rounded_product(Words(weights[panel][query]), factor)));
      }
      lanes_[query] = Ints(excess);
    }
    sum_excesses(count);
  }

  NOINLINE void add_results(const QueryBatch& batch) {
    const ForBatch<Ints>* const sums = sums_;
    const Floats* const value_scales = block_scales_.value_scales;
    const float* const weight_scales = weight_scales_;
    results_.add(batch.queries, softmaxes_, [=](int query, int first, int v) {
      return Dot::total((sums + first)[v][query]) * weight_scales[query] * (value_scales + first)[v];
    });
  }

  KvBlock<Bfloat16>& block_;
  Prefetcher& ahead_;
  ResultTree& results_;
  PackedBlock<Bfloat16, Dot> packed_;
  BlockScales block_scales_;
  const int vectors_ = block_.keys.vectors;
  bool has_measured_keys_, has_measured_values_, block_fits_;
  ForBatch<Bits>* rows_;  // the queries, and then the weights
  ForBatch<Ints>* sums_;  // the scores, and then the weighted sums of values
  // The rest is for each query.
  Softmaxes softmaxes_;
  float score_scales_[kBatchLanes], weight_scales_[kBatchLanes];
  uint32_t shifts_[kBatchLanes];  // from a difference of scores to a shortfall
  uint32_t excesses_[kBatchLanes];
  Floats squares_[kBatchLanes] = {};
  Ints lanes_[kBatchLanes] = {};  // on their way to a sum or a maximum
};

}  // namespace
}  // namespace trunkline
