// Runs one task of attention, and keeps a broken key or value from the rows that do not see it.
#pragma once

#include "attention/task.h"

namespace trunkline {
namespace {

template <class T> void attend_as(T*, const Attention& job, const AttentionTask& task, const AttentionTask* next) {
  TaskAttention<T>(job, task, next).run();
}

void attend_together(const Attention& job, const AttentionTask& task, const AttentionTask* next) {
  with_pool_type(job.pool, [&](auto* type) { attend_as(type, job, task, next); });
}

// Whether one of a row's queries is finite, and its result is not.
bool is_spoiled(const Attention& job, const AttentionTask& task, int row) {
  const int dim = job.heads.dim, group = job.heads.group();
  for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
    const auto index = [&](int first_row) { return size_t(first_row + row) * job.heads.query + head; };
    const bool is_final = task.first_part < 0;
    const float* const result = is_final ? job.output + index(task.first_row) * dim
                                         : job.parts + index(task.first_part) * partial_size(dim) + kPartialHeader;
    const bool is_finite = all_finite(result, is_final ? dim : head_vectors(dim) * kLanes);
    if (!is_finite && all_finite(job.queries + index(task.first_row) * dim, dim)) return true;
  }
  return false;
}

// A key is hidden by giving it a weight of zero, and zero times NaN is NaN. The row that suffers may be in a prefix
// that other requests share. So it is computed again from only the keys that it sees, which gives its usual bits.
void attend(const Attention& job, const AttentionTask& task, const AttentionTask* next) {
  attend_together(job, task, next);
  if (task.visible >= task.keys && task.visible + task.rows - 1 <= task.window) return;
  for (int row = 0; row < task.rows; ++row) {
    const int first = max(0, task.visible + row - task.window), end = min(task.keys, task.visible + row);
    if (first >= end || !is_spoiled(job, task, row)) continue;
    AttentionTask alone = task;
    alone.slots += first;
    alone.position += first;
    alone.keys = alone.visible = end - first;
    alone.first_row += row;
    alone.rows = 1;
    if (task.first_part >= 0) alone.first_part += row;
    attend_together(job, alone, nullptr);
  }
}

}  // namespace
}  // namespace trunkline
