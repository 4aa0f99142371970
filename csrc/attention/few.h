// Attention for a few queries, as in decoding. Memory bounds it, so rows are read where they lie, with
// a head's dimensions in the vector lanes.
#pragma once

#include "attention/view.h"
#include "threads.h"

namespace trunkline {
namespace {

// Two vectors' worth of a row, in whichever order is cheapest. `place_in_pair` says where an element lands.
template <class T> INLINE Floats load_half(const T* pair, int half) { return load(pair + half * kLanes); }
template <class T> constexpr int place_in_pair(const T*, int at) { return at; }

INLINE Floats load_half(const Bfloat16* pair, int half) {
  return Floats(half ? read<Bits>(pair) & 0xffff0000 : read<Bits>(pair) << 16);
}
constexpr int place_in_pair(const Bfloat16*, int at) { return at % 2 * kLanes + at / 2; }

template <class T, int Dim> class FewQueries {
 public:
  static constexpr int kMostQueries = kLanes == 16 ? 12 : kLanes == 8 ? 10 : 4;  // past which repacking pays

  static bool suits(const TaskView<T, Dim>& view) {
    return view.queries <= kMostQueries && view.dim() % (2 * kLanes) == 0;
  }

  explicit FewQueries(const TaskView<T, Dim>& view) : view_(view) {
    queries_ = reinterpret_cast<Floats*>(scratch(2 * view.queries * view.dim() * sizeof(float)));
    outputs_ = queries_ + view.queries * head_vectors();
    for (int query = 0; query < view.queries; ++query) {
      most_[query] = kHiddenScore;
      sums_[query] = Floats{};
      for (int v = 0; v < head_vectors(); ++v) outputs_[query * head_vectors() + v] = Floats{};
      const float* const given = view.query(query);
      float* const placed = reinterpret_cast<float*>(queries_ + query * head_vectors());
      for (int at = 0; at < view.dim(); ++at) placed[place(at)] = given[at] * view.score_scale;
    }
  }

  void run() {
    const int keys = view_.task.keys, passes = ceil_div(view_.queries, kQueriesAtOnce);
    for (int key = 0; key < min(keys, kBlock); ++key) view_.prefetch(key);
    for (int first = 0; first < keys; first += kBlock) {
      for (int pass = 0; pass < passes; ++pass) {
        const int query = pass * view_.queries / passes;
        with_count<kQueriesAtOnce>((pass + 1) * view_.queries / passes - query, [&](auto queries) {
          attend_block<decltype(queries)::value>(query, first, min(kBlock, keys - first));
        });
      }
    }
    for (int query = 0; query < view_.queries; ++query) {
      const float sum = lane_sum(sums_[query]);
      float* result = view_.result(query, most_[query], sum);
      const float* const placed = reinterpret_cast<const float*>(outputs_ + query * head_vectors());
      for (int at = 0; at < view_.dim(); ++at) result[at] = placed[place(at)] * (1 / sum);
    }
  }

 private:
  static constexpr int kBlock = 32;
  static constexpr int kQueriesAtOnce = 4;
  static constexpr int kSums = kSumRegisters * 2 / 3;  // with more, the compiler spills

  INLINE int head_vectors() const { return view_.dim() / kLanes; }

  static INLINE int place(unsigned at) {
    return at / (2 * kLanes) * 2 * kLanes + place_in_pair(static_cast<const T*>(nullptr), at % (2 * kLanes));
  }

  // Each product prefetches half of the next block.
  template <int Queries> NOINLINE void attend_block(int query, int first, int count) {
    Floats products[Queries][kBlock];
    Floats weights[Queries][kBlock / kLanes];
    int32_t padded[2 * kBlock];
    const int32_t* slots = view_.task.slots + first;
    if (const int left = view_.task.keys - first; left < 2 * kBlock) {
      for (int at = 0; at < 2 * kBlock; ++at) padded[at] = slots[min(at, left - 1)];
      slots = padded;
    }
    multiply_keys<Queries>(query, slots, count, products);
    UNROLL for (int q = 0; q < Queries; ++q) weigh(query + q, first, count, products[q], weights[q]);
    add_values<Queries>(query, slots, count, reinterpret_cast<const float*>(weights));
  }

  // Leaves each dot product spread over a vector.
  template <int Queries>
  INLINE void multiply_keys(int query, const int32_t* slots, int count, Floats (*products)[kBlock]) const {
    constexpr int kKeys = Queries * 4 <= kSums ? 4 : 2;  // at once
    const TaskView<T, Dim> view = view_;
    const Floats* const queries = queries_ + query * head_vectors();
    const int end = round_up(count, kLanes), vectors = head_vectors();
    NO_UNROLL for (int key = 0; key < end; key += kKeys) {
      UNROLL for (int at = 0; at < kKeys / 2; ++at) view.prefetch_slot(slots[kBlock + key / 2 + at]);
      const T* rows[kKeys];
      UNROLL for (int at = 0; at < kKeys; ++at) rows[at] = view.keys + int64_t{slots[key + at]} * view.dim();
      Floats sums[Queries][kKeys] = {};
      for (int v = 0; v < vectors; v += 2) {
        UNROLL for (int half = 0; half < 2; ++half) {
          UNROLL for (int at = 0; at < kKeys; ++at) {
            const Floats part = load_half(rows[at] + v * kLanes, half);
            UNROLL for (int q = 0; q < Queries; ++q) sums[q][at] += queries[q * head_vectors() + v + half] * part;
          }
        }
      }
      UNROLL for (int q = 0; q < Queries; ++q) {
        UNROLL for (int at = 0; at < kKeys; ++at) products[q][key + at] = sums[q][at];
      }
    }
  }

  INLINE void weigh(int query, int first, int count, const Floats* products, Floats* weights) {
    const int vectors = ceil_div(count, kLanes), passed = view_.passed(query), visible = view_.visible(query);
    Floats most = splat(most_[query]);
    for (int v = 0; v < vectors; ++v) {
      const Ints keys = lane_numbers() + (first + v * kLanes);
      const Ints seen = (keys >= passed) & (keys < visible);
      weights[v] = seen ? lane_sums(products + v * kLanes) : splat(kHiddenScore);
      most = max(most, weights[v]);
    }
    if (const float raised = lane_max(most); raised > most_[query]) {
      const Floats fade = exp2(splat(most_[query] - raised));
      for (int v = 0; v < head_vectors(); ++v) outputs_[query * head_vectors() + v] *= fade;
      sums_[query] *= fade;
      most_[query] = raised;
    }
    for (int v = 0; v < vectors; ++v) sums_[query] += weights[v] = exp2(weights[v] - most_[query]);
  }

  // Keys past `count` have a weight of zero.
  template <int Queries> INLINE void add_values(int query, const int32_t* slots, int count, const float* weights) {
    constexpr int kWidth = Dim && Queries * 4 <= kSums ? 4 : 2;  // vectors at once
    const TaskView<T, Dim> view = view_;
    const int32_t* ahead = slots + kBlock + kBlock / 2;
    for (int start = 0; start < head_vectors(); start += kWidth) {
      Floats* const outputs = outputs_ + query * head_vectors() + start;
      Floats sums[Queries][kWidth] = {};
      NO_UNROLL for (int key = 0; key < count; key += 2) {
        if (start == 0) view.prefetch_slot(*ahead++);
        UNROLL for (int at = 0; at < 2; ++at) {
          const T* const row = view.values + int64_t{slots[key + at]} * view.dim() + start * kLanes;
          UNROLL for (int v = 0; v < kWidth; ++v) {
            const Floats part = load_half(row + v / 2 * 2 * kLanes, v % 2);
            UNROLL for (int q = 0; q < Queries; ++q) sums[q][v] += weights[q * kBlock + key + at] * part;
          }
        }
      }
      UNROLL for (int q = 0; q < Queries; ++q) {
        UNROLL for (int v = 0; v < kWidth; ++v) outputs[q * head_vectors() + v] += sums[q][v];
      }
    }
  }

  const TaskView<T, Dim> view_;
  Floats *queries_, *outputs_;
  float most_[kMostQueries];
  Floats sums_[kMostQueries];
};

}  // namespace
}  // namespace trunkline
