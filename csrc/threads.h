// The kernels' thread pool. One thread at a time may call into it.
//
// It is not OpenMP because a loop here does not wait for a worker that has not started on it: the
// server's process often has that worker's core. Each thread also keeps to one run of indices, which
// lets it prefetch across tasks, and steals only when that is done.
#pragma once

#include <cstddef>

namespace trunkline {

void set_threads(int count);
int thread_count();

void run_tasks(int count, void (*task)(const void* context, int index), const void* context);

template <class Task>
static void parallel_for(int count, const Task& task) {
  run_tasks(count, [](const void* context, int index) { (*static_cast<const Task*>(context))(index); }, &task);
}

// The calling thread's working memory, aligned to a cache line and valid until it asks again.
char* scratch(size_t bytes);

}  // namespace trunkline
