// The kernels' thread pool. One thread at a time may call into it.
//
// It is not OpenMP because a loop here does not wait for a worker that has not started on it: the
// server's process often has that worker's core. Each thread also keeps to one run of indices, which
// lets it prefetch across tasks, and steals only when that is done.
#pragma once

#include "api.h"

namespace trunkline {

void set_threads(int count);
int thread_count();

void run_tasks(int count, void (*task)(const void* context, int index), const void* context, Streams next);

// Until the next loop begins, each worker prefetches the start of its share of `next`.
template <class Task>
static void parallel_for(int count, const Task& task, Streams next = {}) {
  const auto call = [](const void* context, int index) { (*static_cast<const Task*>(context))(index); };
  run_tasks(count, call, &task, next);
}

// For work so light that a few rows are not worth waking a thread for.
template <class Body> static void for_each_row(int rows, Body body) {
  constexpr int kRowsPerTask = 16;
  parallel_for((rows + kRowsPerTask - 1) / kRowsPerTask, [&](int task) {
    for (int row = task * kRowsPerTask; row < rows && row < (task + 1) * kRowsPerTask; ++row) body(size_t(row));
  });
}

// A thread that prepares a loop also runs its tasks, so the two cannot share working memory.
enum class Scope { task, loop };

// The calling thread's working memory, aligned to a cache line and valid until it asks again.
char* scratch(size_t bytes, Scope scope = Scope::task);

namespace {

// Carves aligned arrays out of some memory. With none, it only measures them.
struct Arena {
  char* memory = nullptr;
  size_t used = 0;

  template <class V> V* take(size_t count) {
    const size_t start = used;
    used += (count * sizeof(V) + 63) / 64 * 64;
    return memory ? reinterpret_cast<V*>(memory + start) : nullptr;
  }
};

template <class LayOut> void lay_out_scratch(Scope scope, LayOut lay_out) {
  Arena measured;
  lay_out(measured);
  Arena arena{scratch(measured.used, scope)};
  lay_out(arena);
}

}  // namespace
}  // namespace trunkline
