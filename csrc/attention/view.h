// A task's queries, keys, values and results, as both attention kernels see them.
#pragma once

#include "simd.h"

namespace trunkline {
namespace {

// Finite, so that a query that sees none of a task's keys gets a weight of zero rather than NaN.
constexpr float kHiddenScore = -1e30f;

// Queries are numbered through the task's rows, and within a row through the head's group.
// Dim is the size of a head, or 0 if that is known only at run time.
template <class T, int Dim> struct TaskView {
  const Attention& job;
  const AttentionTask& task;
  const int group = job.heads.group();
  const int queries = task.rows * group;
  const float score_scale = kLog2E / job.score_divisor;  // scores are kept as powers of two
  const T* const keys = reinterpret_cast<const T*>(job.pool.keys) + task.head * job.pool.slots * dim();
  const T* const values = reinterpret_cast<const T*>(job.pool.values) + task.head * job.pool.slots * dim();

  INLINE int dim() const { return Dim ? Dim : job.heads.dim; }
  INLINE const T* key(int index) const { return keys + int64_t{task.slots[index]} * dim(); }
  INLINE const T* value(int index) const { return values + int64_t{task.slots[index]} * dim(); }
  // A query sees the keys from `passed` up to `visible`.
  int passed(int query) const { return task.visible + query / group - task.window; }
  int visible(int query) const { return min(task.keys, task.visible + query / group); }
  int head(int query) const { return task.head * group + query % group; }

  const float* query(int index) const {
    return job.queries + (size_t(task.first_row + index / group) * job.heads.query + head(index)) * dim();
  }

  // A key with its value: memory serves two streams faster than one.
  INLINE void prefetch_slot(int64_t slot) const {
    for (int at = 0; at < dim(); at += 64 / sizeof(T)) {
      __builtin_prefetch(keys + slot * dim() + at);
      __builtin_prefetch(values + slot * dim() + at);
    }
  }
  INLINE void prefetch(int index) const { prefetch_slot(task.slots[min(index, task.keys - 1)]); }

  INLINE void prefetch_head(const float* head) const {
    for (int at = 0; at < dim(); at += 64 / sizeof(float)) __builtin_prefetch(head + at);
  }

  bool final() const { return task.first_part < 0; }
  size_t result_index(int query) const {
    return size_t((final() ? task.first_row : task.first_part) + query / group) * job.heads.query + head(query);
  }
  float* place_of_result(int query) const { return (final() ? job.output : job.parts) + result_index(query) * dim(); }

  // Records a query's softmax denominator, `sum` times 2^`most`, and says where its result goes.
  float* result(int query, float most, float sum) const {
    if (!final()) job.part_weights[result_index(query)] = most + __builtin_log2f(sum);
    return place_of_result(query);
  }
};

void merge(const Attention& job, int row, const int* parts, int count) {
  const int heads = job.heads.query, dim = job.heads.dim;
  for (int head = 0; head < heads; ++head) {
    float most = kHiddenScore, sum = 0;
    for (int at = 0; at < count; ++at) most = max(most, job.part_weights[size_t(parts[at]) * heads + head]);
    for (int at = 0; at < count; ++at) {
      float& weight = job.part_weights[size_t(parts[at]) * heads + head];
      sum += weight = exp2(splat(weight - most))[0];
    }
    for (int first = 0; first < dim; first += kLanes) {
      Floats total{};
      for (int at = 0; at < count; ++at) {
        const size_t part = size_t(parts[at]) * heads + head;
        total += load(job.parts + part * dim + first, dim - first) * job.part_weights[part];
      }
      store(job.output + (size_t(row) * heads + head) * dim + first, total / sum, dim - first);
    }
  }
}

}  // namespace
}  // namespace trunkline
