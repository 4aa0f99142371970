// Loops that find what the processor can do at best, for benchmarks to compare the kernels with.
#pragma once

#include "matmul/dot.h"
#include "threads.h"

namespace trunkline {
namespace {

// Every thread repeats bfloat16's multiply-add loop on operands in its L1 cache. Returns the operations done.
double multiply_in_cache(int repeats) {
  using Dot = Arithmetic<Bfloat16>::Weights;
  constexpr int kVectors = 128 / kLanes;
  parallel_for(thread_count(), [=](int) {
    Bits tile[kVectors * Dot::kRows] = {};
    alignas(64) Dot::Stored panel[kVectors * kLanes * kPanelWidth] = {};
    Sums<Dot, Dot::kRows> sums;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      asm volatile("" : : "r"(tile), "r"(panel) : "memory");  // or the compiler would know that they are zero
      sums.multiply(tile, panel, kVectors);
    }
    sums.copy_to(reinterpret_cast<Dot::Sum(*)[2]>(scratch(sizeof sums)));
  });
  return 2.0 * thread_count() * repeats * Dot::kRows * kPanelWidth * kVectors * kLanes * Dot::kDepth;
}

// The threads read `bytes` between them, each as eight streams, and do nothing with them.
void read_memory(const char* memory, size_t bytes) {
  constexpr int kStreamCount = 8, kAheadBytes = 512;
  const size_t stream_bytes = ((bytes / thread_count() / kStreamCount / 64 - 1) | 1) * 64;  // odd, for the cache's sets
  parallel_for(thread_count(), [=](int thread) {
    const char* const start = memory + thread * kStreamCount * stream_bytes;
    for (const char* line = start; line < start + stream_bytes; line += 64) {
      UNROLL for (int stream = 0; stream < kStreamCount; ++stream) {
        __builtin_prefetch(line + stream * stream_bytes + kAheadBytes, 0, 2);
        static_cast<void>(*static_cast<const volatile char*>(line + stream * stream_bytes));
      }
    }
  });
}

}  // namespace
}  // namespace trunkline
