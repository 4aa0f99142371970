// What the arithmetics on bytes share: turning integer sums into results.
#pragma once

#include "matmul/blocks/panels.h"

namespace trunkline {
namespace {

INLINE Floats broadcast(const float* value) { return Floats(broadcast(reinterpret_cast<const uint32_t*>(value))); }

template <int Rows, class Body> INLINE void for_each_sum(Body body) {
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int v = 0; v < 2; ++v) body(row, v);
  }
}

// An address that the compiler cannot follow. Else it carries a loop's sums from turn to turn, in
// registers that the loop has no room for, and spills them.
template <class T> INLINE T* kept_in_memory(T* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// Adds the sums of codes times activations to the totals, as sums of weights times activations.
// One kind of instruction at a time is quicker than one sum at a time.
template <int Rows, class Inputs, class Group>
INLINE void add_scaled(Floats (&sums)[Rows][2], const Inputs* x, const Group& group, Floats (*totals)[2]) {
  totals = kept_in_memory(totals);
  const Floats scales[2] = {group.scales[0], group.scales[1]}, offsets[2] = {group.offsets[0], group.offsets[1]};
  for_each_sum<Rows>([&](int row, int v) INLINED { pin(sums[row][v] = fma(sums[row][v], scales[v], totals[row][v])); });
  UNROLL for (int row = 0; row < Rows; ++row) {
    const Floats inputs_sum = broadcast(&x[row].sum);
    UNROLL for (int v = 0; v < 2; ++v) pin(sums[row][v] = fma(inputs_sum, offsets[v], sums[row][v]));
  }
  for_each_sum<Rows>([&](int row, int v) INLINED { totals[row][v] = sums[row][v]; });
}

}  // namespace
}  // namespace trunkline
