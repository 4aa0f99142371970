// Mamba-2's scan, and its gated norm.
#pragma once

#include "recurrent/chain.h"
#include "rowwise.h"

namespace trunkline {
namespace {

// One head, a strip of its state's columns at a time. The scan's matmul form rounds by where its chunks begin, so
// it would make a row's bits depend on the cache.
class MambaHead {
 public:
  MambaHead(const MambaScan& job, const Chain& chain, int head) : job_(job), chain_(chain), head_(head) {
    lay_out_scratch(Scope::task, [&](Arena& arena) {
      local_ = arena.take<float>(job.state_dim * kStrip);
      steps_ = arena.take<Step>(chain.rows());
    });
  }

  void run() const {
    if (const float* source = chain_.source(state_offset_)) {
      for (int at = 0; at < job_.state_dim * job_.head_dim; at += 16) __builtin_prefetch(source + at, 0, 2);
    }
    for (int row = 0; row < chain_.rows(); ++row) {
      const float given = job_.steps[size_t(chain_.first_row() + row) * job_.heads + head_];
      const float size = min(job_.most_step, max(job_.least_step, softplus(given + job_.step_bias[head_])));
      steps_[row] = {size, decay_factor(-job_.decay_rate[head_] * size)};
    }
    for (int column = 0; column < job_.head_dim; column += kStrip) {
      column + kStrip <= job_.head_dim ? run_strip<true>(column) : run_strip<false>(column);
    }
  }

 private:
  // Enough sums under way to hide their latency, in a strip that fits the L1 cache.
  static constexpr int kVectors = kLanes < 16 ? 4 : 2, kStrip = kVectors * kLanes;

  struct Step {
    float size, decay;
  };

  template <bool Whole> NOINLINE void run_strip(int column) const {
    const int width = Whole ? kStrip : job_.head_dim - column;
    const Strip<kStrip> strip{chain_, state_offset_ + column, job_.state_dim, job_.head_dim, local_};
    strip.for_each_row([&](int row, StripMove move) INLINED { advance(row, column, width, move); });
  }

  INLINE void advance(int row, int column, int width, StripMove move) const {
    const int dim = job_.state_dim, inner = job_.heads * job_.head_dim, channels = inner + 2 * job_.groups * dim;
    const size_t index = chain_.first_row() + row;
    const float* const inputs = job_.xbc + index * channels;
    const float* const x = inputs + head_ * job_.head_dim + column;
    const float *const b = inputs + inner + head_ / (job_.heads / job_.groups) * dim, *const c = b + job_.groups * dim;
    float* const output = job_.output + index * inner + head_ * job_.head_dim + column;
    // Rows lie too far apart for the processor to foresee the next.
    for (int at = 0; at < dim; at += 16) __builtin_prefetch(b + channels + at), __builtin_prefetch(c + channels + at);
    for (int at = 0; at < kStrip; at += 16) __builtin_prefetch(x + channels + at), __builtin_prefetch(output + at, 1);

    const Floats decay = splat(steps_[row].decay);
    Floats written[kVectors], answer[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats given = load(x + v * kLanes, width - v * kLanes);
      written[v] = given * steps_[row].size;
      answer[v] = given * job_.skip[head_];
    }
    for (int at = 0; at < dim; ++at, move.from += move.from_stride, move.to += move.to_stride) {
      const Floats b_at = splat(b[at]), c_at = splat(c[at]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats state = fma(b_at, written[v], load(move.from + v * kLanes, width - v * kLanes) * decay);
        store(move.to + v * kLanes, state, width - v * kLanes);
        answer[v] = fma(c_at, state, answer[v]);
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) store(output + v * kLanes, answer[v], width - v * kLanes);
  }

  const MambaScan& job_;
  const Chain chain_;
  const int head_;
  const size_t state_offset_ = size_t(head_) * job_.state_dim * job_.head_dim;
  float* local_;
  Step* steps_;
};

void mamba_scan(const MambaScan& job, const Recurrence& step, int rows) {
  parallel_for(job.heads * step.chains,
               [&](int task) { MambaHead(job, {step, task % step.chains}, task / step.chains).run(); });
  const int inner = job.heads * job.head_dim, group_width = inner / job.groups;
  for_each_row(rows, [&](size_t row) {
    float* const result = job.output + row * inner;
    for (int at = 0; at < inner; at += kLanes) {
      const int left = inner - at;
      store(result + at, load(result + at, left) * silu(load(job.z + row * inner + at, left)), left);
    }
    for (int at = 0; at < inner; at += group_width) normalize(result + at, job.norm + at, job.eps, group_width);
  });
}

}  // namespace
}  // namespace trunkline
