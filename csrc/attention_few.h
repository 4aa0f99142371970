// Attention for a few queries, as in decoding. Memory bounds it, so rows are read where they lie, with
// a head's dimensions in the vector lanes.
#pragma once

#include "attention_view.h"
#include "threads.h"

namespace trunkline {
namespace {

template <class T> class FewQueries {
 public:
  static constexpr int kMostQueries = kLanes + kLanes / 2;

  static bool suits(const TaskView<T>& view) { return view.queries <= kMostQueries && view.dim % (2 * kLanes) == 0; }

  explicit FewQueries(const TaskView<T>& view) : view_(view), vectors_(view.dim / kLanes) {
    queries_ = reinterpret_cast<Floats*>(scratch(2 * view.queries * view.dim * sizeof(float)));
    outputs_ = queries_ + view.queries * vectors_;
    for (int query = 0; query < view.queries; ++query) {
      most_[query] = kHiddenScore;
      sums_[query] = Floats{};
      for (int v = 0; v < vectors_; ++v) {
        queries_[query * vectors_ + v] = load(view.query(query) + v * kLanes) * view.score_scale;
        outputs_[query * vectors_ + v] = Floats{};
      }
    }
  }

  void run() {
    const int keys = view_.task.keys, passes = ceil_div(view_.queries, kQueriesAtOnce);
    for (int key = 0; key < min(keys, kBlock); ++key) view_.prefetch(view_.key(key));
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
      for (int v = 0; v < vectors_; ++v) store(result + v * kLanes, outputs_[query * vectors_ + v] / sum);
    }
  }

 private:
  static constexpr int kBlock = 32;
  static constexpr int kQueriesAtOnce = 4;

  template <int Queries> __attribute__((noinline)) void attend_block(int query, int first, int count) {
    Floats products[Queries][kBlock];
    Floats weights[Queries][kBlock / kLanes];
    multiply_keys<Queries>(query, first, count, products);
    UNROLL for (int q = 0; q < Queries; ++q) weigh(query + q, first, count, products[q], weights[q]);
    add_values<Queries>(query, first, count, reinterpret_cast<const float*>(weights));
  }

  // Leaves each dot product spread over a vector. Meanwhile this block's values are prefetched.
  template <int Queries> INLINE void multiply_keys(int query, int first, int count, Floats (*products)[kBlock]) {
    const Floats* queries = queries_ + query * vectors_;
    for (int key = 0; key < round_up(count, kLanes); key += 2) {
      const int a = first + min(key, count - 1), b = first + min(key + 1, count - 1);
      view_.prefetch(view_.value(a));
      view_.prefetch(view_.value(b));
      const T *row_a = view_.key(a), *row_b = view_.key(b);
      Floats sums[Queries][2] = {};
      for (int v = 0; v < vectors_; ++v) {
        const Floats from_a = load(row_a + v * kLanes), from_b = load(row_b + v * kLanes);
        UNROLL for (int q = 0; q < Queries; ++q) {
          sums[q][0] += queries[q * vectors_ + v] * from_a;
          sums[q][1] += queries[q * vectors_ + v] * from_b;
        }
      }
      UNROLL for (int q = 0; q < Queries; ++q) products[q][key] = sums[q][0], products[q][key + 1] = sums[q][1];
    }
  }

  INLINE void weigh(int query, int first, int count, const Floats* products, Floats* weights) {
    const int vectors = ceil_div(count, kLanes), visible = view_.visible(query) - first;
    Floats most = splat(most_[query]);
    for (int v = 0; v < vectors; ++v) {
      weights[v] = lane_numbers() < visible - v * kLanes ? lane_sums(products + v * kLanes) : splat(kHiddenScore);
      most = max(most, weights[v]);
    }
    if (const float raised = lane_max(most); raised > most_[query]) {
      const Floats fade = exp2(splat(most_[query] - raised));
      for (int v = 0; v < vectors_; ++v) outputs_[query * vectors_ + v] *= fade;
      sums_[query] *= fade;
      most_[query] = raised;
    }
    for (int v = 0; v < vectors; ++v) sums_[query] += weights[v] = exp2(weights[v] - most_[query]);
  }

  // Meanwhile the next block's keys are prefetched.
  template <int Queries> INLINE void add_values(int query, int first, int count, const float* weights) {
    const int last = view_.task.keys - 1;
    for (int v = 0; v < vectors_; v += 2) {
      Floats* outputs = outputs_ + query * vectors_ + v;
      Floats sums[Queries][2];
      UNROLL for (int q = 0; q < Queries; ++q) sums[q][0] = outputs[q * vectors_], sums[q][1] = outputs[q * vectors_ + 1];
      for (int key = 0; key < count; ++key) {
        __builtin_prefetch(view_.key(min(first + kBlock + key, last)) + v * kLanes, 0, 2);
        const T* row = view_.value(first + key) + v * kLanes;
        const Floats left = load(row), right = load(row + kLanes);
        UNROLL for (int q = 0; q < Queries; ++q) {
          sums[q][0] += weights[q * kBlock + key] * left;
          sums[q][1] += weights[q * kBlock + key] * right;
        }
      }
      UNROLL for (int q = 0; q < Queries; ++q) outputs[q * vectors_] = sums[q][0], outputs[q * vectors_ + 1] = sums[q][1];
    }
  }

  const TaskView<T>& view_;
  const int vectors_;
  Floats *queries_, *outputs_;
  float most_[kMostQueries];
  Floats sums_[kMostQueries];
};

}  // namespace
}  // namespace trunkline
