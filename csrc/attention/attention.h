// Runs one task of attention with the kernel that suits it, and keeps a broken key or value from the rows
// that do not see it.
#pragma once

#include "attention/few.h"
#include "attention/many.h"

namespace trunkline {
namespace {

template <int Dim, class T> void attend_as(const Attention& job, const AttentionTask& task, T*) {
  const TaskView<T, Dim> view{job, task};
  if (FewQueries<T, Dim>::suits(view)) {
    FewQueries<T, Dim>(view).run();
  } else {
    ManyQueries<T, Dim>(view).run();
  }
}

void attend_together(const Attention& job, const AttentionTask& task) {
  // The usual heads get code of their own, in the default dtype only: each copy takes seconds to compile.
  Bfloat16* const usual = nullptr;
  if (job.pool.dtype == Dtype::bfloat16 && job.heads.dim == 64) return attend_as<64>(job, task, usual);
  if (job.pool.dtype == Dtype::bfloat16 && job.heads.dim == 128) return attend_as<128>(job, task, usual);
  if (job.pool.dtype == Dtype::bfloat16 && job.heads.dim == 256) return attend_as<256>(job, task, usual);
  with_type(job.pool.dtype, [&](auto* type) { attend_as<0>(job, task, type); });
}

// A task's rows, without regard to the pool's dtype.
using RowsView = TaskView<float, 0>;

// One of a task's rows, given only the keys that it sees.
void attend_alone(const RowsView& view, int row) {
  const int query = row * view.group, passed = max(0, view.passed(query));
  AttentionTask alone = view.task;
  alone.keys = alone.visible = view.visible(query) - passed;
  if (alone.keys <= 0) {
    for (int at = query; at < query + view.group; ++at) {
      memset(view.result(at, kHiddenScore, 1), 0, view.dim() * sizeof(float));
    }
    return;
  }
  alone.slots += passed;
  alone.rows = 1;
  alone.first_row += row;
  if (!view.final()) alone.first_part += row;
  attend_together(view.job, alone);
}

// The kernels hide a key by giving it a weight of zero, and zero times NaN is NaN. The row that suffers may be
// in a prefix that other requests share. Mending that afterwards keeps the masks out of the inner loops.
void attend(const Attention& job, const AttentionTask& task) {
  attend_together(job, task);
  const RowsView view{job, task};
  if (view.visible(0) == task.keys && view.passed(view.queries - 1) <= 0) return;
  const int width = view.group * view.dim();
  for (int row = 0, query = 0; row < task.rows; ++row, query += view.group) {
    if (!all_finite(view.place_of_result(query), width) && all_finite(view.query(query), width)) {
      attend_alone(view, row);
    }
  }
}

}  // namespace
}  // namespace trunkline
