// Attention for a few queries, as in decoding. Memory bounds it, so rows are read where they lie, with
// a head's dimensions in the vector lanes.
#pragma once

#include "attention_view.h"
#include "threads.h"

namespace trunkline {
namespace {

template <class T, int Dim> class FewQueries {
 public:
  static constexpr int kMostQueries = kLanes > 4 ? kLanes * 3 / 4 : 4;

  static bool suits(const TaskView<T, Dim>& view) {
    return view.queries <= kMostQueries && view.dim() % (2 * kLanes) == 0;
  }

  explicit FewQueries(const TaskView<T, Dim>& view) : view_(view) {
    queries_ = reinterpret_cast<Floats*>(scratch(2 * view.queries * view.dim() * sizeof(float)));
    outputs_ = queries_ + view.queries * head_vectors();
    for (int query = 0; query < view.queries; ++query) {
      most_[query] = kHiddenScore;
      sums_[query] = Floats{};
      for (int v = 0; v < head_vectors(); ++v) {
        queries_[query * head_vectors() + v] = load(view.query(query) + v * kLanes) * view.score_scale;
        outputs_[query * head_vectors() + v] = Floats{};
      }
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
      for (int v = 0; v < head_vectors(); ++v) store(result + v * kLanes, outputs_[query * head_vectors() + v] / sum);
    }
  }

 private:
  static constexpr int kBlock = 32;
  static constexpr int kQueriesAtOnce = 4;

  INLINE int head_vectors() const { return view_.dim() / kLanes; }

  // Each half of the work prefetches half of the next block.
  template <int Queries> NOINLINE void attend_block(int query, int first, int count) {
    Floats products[Queries][kBlock];
    Floats weights[Queries][kBlock / kLanes];
    multiply_keys<Queries>(query, first, count, products);
    UNROLL for (int q = 0; q < Queries; ++q) weigh(query + q, first, count, products[q], weights[q]);
    add_values<Queries>(query, first, count, reinterpret_cast<const float*>(weights));
  }

  // Leaves each dot product spread over a vector.
  template <int Queries> INLINE void multiply_keys(int query, int first, int count, Floats (*products)[kBlock]) {
    const Floats* queries = queries_ + query * head_vectors();
    for (int key = 0; key < round_up(count, kLanes); key += 2) {
      const int a = first + min(key, count - 1), b = first + min(key + 1, count - 1);
      view_.prefetch(first + kBlock + key / 2);
      const T *row_a = view_.key(a), *row_b = view_.key(b);
      Floats sums[Queries][2] = {};
      for (int v = 0; v < head_vectors(); ++v) {
        const Floats from_a = load(row_a + v * kLanes), from_b = load(row_b + v * kLanes);
        UNROLL for (int q = 0; q < Queries; ++q) {
          sums[q][0] += queries[q * head_vectors() + v] * from_a;
          sums[q][1] += queries[q * head_vectors() + v] * from_b;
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
      for (int v = 0; v < head_vectors(); ++v) outputs_[query * head_vectors() + v] *= fade;
      sums_[query] *= fade;
      most_[query] = raised;
    }
    for (int v = 0; v < vectors; ++v) sums_[query] += weights[v] = exp2(weights[v] - most_[query]);
  }

  template <int Queries> INLINE void add_values(int query, int first, int count, const float* weights) {
    constexpr int kWidth = Dim && Queries * 4 <= kSumRegisters ? 4 : 2;  // vectors at once
    const int passes = head_vectors() / kWidth;
    for (int pass = 0; pass < passes; ++pass) {
      Floats* outputs = outputs_ + query * head_vectors() + pass * kWidth;
      Floats sums[Queries][kWidth] = {};
      for (int key = 0; key < count; ++key) {
        if (const int done = pass * kBlock + key; done % (2 * passes) == 0) {
          view_.prefetch(first + kBlock + kBlock / 2 + done / (2 * passes));
        }
        const T* row = view_.value(first + key) + pass * kWidth * kLanes;
        UNROLL for (int v = 0; v < kWidth; ++v) {
          const Floats part = load(row + v * kLanes);
          UNROLL for (int q = 0; q < Queries; ++q) sums[q][v] += weights[q * kBlock + key] * part;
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
