// Layers that update a state along a sequence. A task takes one part of the state through a whole chain of
// updates, so the part stays in the cache and a row's result does not depend on how rows were chunked.
#pragma once

#include "simd.h"
#include "threads.h"

namespace trunkline {
namespace {

struct Chain {
  const Recurrence& step;
  const int index;

  const StateUpdate* begin() const { return step.updates + step.chain_starts[index]; }
  const StateUpdate* end() const { return step.updates + step.chain_starts[index + 1]; }
  int first_row() const { return begin()->first_row; }
  int rows() const { return end()[-1].first_row + end()[-1].rows - first_row(); }

  // Null for a state of zeros, and for one that is not kept.
  const float* source(size_t offset) const { return begin()->position ? slot(begin()->source) + offset : nullptr; }
  float* target(const StateUpdate& update, size_t offset) const {
    return update.target >= 0 ? slot(update.target) + offset : nullptr;
  }
  float* slot(int number) const { return step.states.data + number * step.states.stride; }
};

INLINE float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

// What is left of a state after a step. Anything fainter would only make subnormal numbers, which are slow.
INLINE float decay_factor(float exponent) { return exponent < -40 ? 0 : __builtin_expf(exponent); }

// Where one row reads a strip of a state's columns, and where it leaves them.
struct StripMove {
  const float* from;
  int from_stride;
  float* to;
  int to_stride;
};

// Takes a strip of a state, [height, stride], through a chain's rows. Between rows it lies in `local`, which is
// `Width` wide. The first row reads the source and an update's last row writes its target, so decoding copies nothing.
template <int Width> struct Strip {
  const Chain& chain;
  size_t offset;  // within a slot
  int height, stride;
  float* local;
  const float* first = chain.source(offset) ? chain.source(offset) : zeros();

  float* zeros() const { return static_cast<float*>(memset(local, 0, height * Width * sizeof(float))); }
  int stride_of(const float* strip) const { return strip == local ? Width : stride; }

  template <class Advance> INLINE void for_each_row(Advance advance) const {
    const float* from = first;
    int row = 0;
    for (const StateUpdate& update : chain) {
      float* const target = chain.target(update, offset);
      for (int left = update.rows; left--; ++row) {
        float* const to = target && !left ? target : local;
        advance(row, StripMove{from, stride_of(from), to, stride_of(to)});
        from = to;
      }
    }
  }
};

}  // namespace
}  // namespace trunkline
