// The gated delta rule.
#pragma once

#include "recurrent/chain.h"
#include "rowwise.h"

namespace trunkline {
namespace {

// One head. The columns of its state are independent, so a strip of them that fits
// the L1 cache goes through all the rows, in one pass a row: decay, correct, answer the query, and recall
// the next row's key. The rule's matmul form would save at most a quarter of the arithmetic.
class DeltaHead {
 public:
  DeltaHead(const DeltaRule& job, const Chain& chain, int head) : job_(job), chain_(chain), head_(head) {
    lay_out_scratch(Scope::task, [&](Arena& arena) {
      local_ = arena.take<float>(job.key_dim * kStrip);
      gates_ = arena.take<Gates>(rows_);
      rows_memory_ = arena.take<float>(size_t(rows_) * row_size_);
    });
  }

  void run() const {
    if (const float* source = chain_.source(state_offset_)) {
      for (int at = 0; at < job_.key_dim * job_.value_dim; at += 16) __builtin_prefetch(source + at, 0, 2);
    }
    for (int row = 0; row < rows_; ++row) prepare(row);
    for (int column = 0; column < job_.value_dim; column += kStrip) {
      column + kStrip <= job_.value_dim ? run_strip<true>(column) : run_strip<false>(column);
    }
    for (int row = 0; row < rows_; ++row) finish(row);
  }

 private:
  static constexpr int kStrip = 2 * kLanes;

  struct Gates {
    float decay, strength;
  };

  // Copied side by side: in the input, rows lie a multiple of the cache's stride apart.
  float* value(int row) const { return rows_memory_ + size_t(row) * row_size_; }  // and later the row's answer
  float* query(int row) const { return value(row) + round_up(job_.value_dim, kStrip); }
  float* key(int row) const { return query(row) + job_.key_dim; }

  void copy_with_length(float* to, const float* from, float length) const {
    const int dim = job_.key_dim;
    const float factor = length / __builtin_sqrtf(sum_of_squares(from, dim) + 1e-6f);
    for (int at = 0; at < dim; at += kLanes) store(to + at, load(from + at, dim - at) * factor, dim - at);
  }

  void prepare(int row) const {
    const size_t index = chain_.first_row() + row;
    const int keys_width = job_.key_heads * job_.key_dim, heads = job_.value_heads;
    const float* const qkv = job_.qkv + index * (2 * keys_width + heads * job_.value_dim);
    const int key_head = job_.tiled_heads ? head_ % job_.key_heads : head_ / (heads / job_.key_heads);
    const float* const given = qkv + key_head * job_.key_dim;
    copy_with_length(query(row), given, 1 / __builtin_sqrtf(job_.key_dim));
    copy_with_length(key(row), given + keys_width, 1);
    memcpy(value(row), qkv + 2 * keys_width + head_ * job_.value_dim, job_.value_dim * sizeof(float));
    const float* const gates = job_.gates + index * 2 * heads + head_;
    const float exponent = -job_.decay_rate[head_] * softplus(gates[heads] + job_.decay_bias[head_]);
    gates_[row] = {decay_factor(exponent), 1 / (1 + __builtin_expf(-gates[0]))};
  }

  template <bool Whole> NOINLINE void run_strip(int column) const {
    const int dim = job_.key_dim, width = Whole ? kStrip : job_.value_dim - column;
    const Strip<kStrip> strip{chain_, state_offset_ + column, dim, job_.value_dim, local_};
    Floats recalled[2] = {};
    for (int at = 0, stride = strip.stride_of(strip.first); at < dim; ++at) {
      UNROLL for (int v = 0; v < 2; ++v) {
        const Floats state = load(strip.first + at * stride + v * kLanes, width - v * kLanes);
        recalled[v] = fma(splat(key(0)[at]), state, recalled[v]);
      }
    }
    strip.for_each_row([&](int row, StripMove move) INLINED { advance(row, column, width, move, recalled); });
  }

  INLINE void advance(int row, int column, int width, StripMove move, Floats* recalled) const {
    const float *const q = query(row), *const k = key(row), *const next_k = key(min(row + 1, rows_ - 1));
    const Gates gates = gates_[row];
    Floats correction[2], answer[2] = {};
    UNROLL for (int v = 0; v < 2; ++v) {
      correction[v] = gates.strength * (load(value(row) + column + v * kLanes) - gates.decay * recalled[v]);
      recalled[v] = Floats{};
    }
    for (int at = 0, dim = job_.key_dim; at < dim; ++at, move.from += move.from_stride, move.to += move.to_stride) {
      const Floats q_at = splat(q[at]), k_at = splat(k[at]), next_k_at = splat(next_k[at]);
      UNROLL for (int v = 0; v < 2; ++v) {
        const Floats decayed = load(move.from + v * kLanes, width - v * kLanes) * gates.decay;
        const Floats state = fma(k_at, correction[v], decayed);
        store(move.to + v * kLanes, state, width - v * kLanes);
        answer[v] = fma(q_at, state, answer[v]);
        recalled[v] = fma(next_k_at, state, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < 2; ++v) store(value(row) + column + v * kLanes, answer[v]);
  }

  void finish(int row) const {
    const int dim = job_.value_dim;
    const size_t start = (size_t(chain_.first_row() + row) * job_.value_heads + head_) * dim;
    normalize(value(row), job_.norm, job_.eps, dim);
    for (int at = 0; at < dim; at += kLanes) {
      store(job_.output + start + at, load(value(row) + at) * silu(load(job_.z + start + at, dim - at)), dim - at);
    }
  }

  const DeltaRule& job_;
  const Chain chain_;
  const int head_;
  const int rows_ = chain_.rows();
  const int row_size_ = round_up(job_.value_dim, kStrip) + 2 * job_.key_dim;
  const size_t state_offset_ = size_t(head_) * job_.key_dim * job_.value_dim;
  float *local_, *rows_memory_;
  Gates* gates_;
};

void delta_rule(const DeltaRule& job, const Recurrence& step) {
  parallel_for(job.value_heads * step.chains,
               [&](int task) { DeltaHead(job, {step, task % step.chains}, task / step.chains).run(); });
}

}  // namespace
}  // namespace trunkline
