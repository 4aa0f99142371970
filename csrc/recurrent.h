// Layers that update a state along a sequence. A task takes one part of the state through a whole chain of
// updates, so the part stays in the cache and a row's result does not depend on how rows were chunked.
#pragma once

#include "rowwise.h"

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

constexpr int kMostTaps = 4;
constexpr int kChannelsPerTask = 512;

template <int Taps> void convolve_channels(const Convolution job, const Chain& chain, int first) {
  const int count = min(kChannelsPerTask, job.channels - first);
  const size_t channels = job.channels;
  alignas(64) float tail[Taps][kChannelsPerTask] = {};  // its last row is for the newest input
  if (const float* source = chain.source(first)) {
    for (int tap = 0; tap < Taps - 1; ++tap) memcpy(tail[tap], source + tap * channels, count * sizeof(float));
  }
  for (const StateUpdate& update : chain) {
    for (int row = update.first_row; row < update.first_row + update.rows; ++row) {
      const float* const input = job.input + row * channels * (job.gated ? 3 : 1) + first;
      for (int at = 0; at < count; at += kLanes) {
        const auto part = [=](const float* rows, int index) { return load(rows + index * channels + at, count - at); };
        store(tail[Taps - 1] + at, job.gated ? part(input, 0) * part(input, 2) : part(input, 0));
        Floats sum{};
        UNROLL for (int tap = 0; tap < Taps; ++tap) {
          sum = fma(part(job.weight + first, tap), load(tail[tap] + at), sum);
          if (tap) store(tail[tap - 1] + at, load(tail[tap] + at));
        }
        store(job.output + row * channels + first + at, job.gated ? part(input, 1) * sum : silu(sum), count - at);
      }
    }
    if (float* target = chain.target(update, first)) {
      for (int tap = 0; tap < Taps - 1; ++tap) memcpy(target + tap * channels, tail[tap], count * sizeof(float));
    }
  }
}

void convolve(const Convolution& job, const Recurrence& step) {
  const int parts = ceil_div(job.channels, kChannelsPerTask);
  parallel_for(parts * step.chains, [&](int task) {
    with_count<kMostTaps>(job.taps, [&](auto taps) {
      convolve_channels<decltype(taps)::value>(job, {step, task % step.chains}, task / step.chains * kChannelsPerTask);
    });
  });
}

// The gated delta rule for one head. The columns of its state are independent, so a strip of them that fits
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
    const float a = gates[heads] + job_.decay_bias[head_];
    const float exponent = -job_.decay_rate[head_] * (a > 20 ? a : __builtin_log1pf(__builtin_expf(a)));
    // A fainter decay would only make subnormal numbers, which are slow.
    gates_[row] = {exponent < -40 ? 0 : __builtin_expf(exponent), 1 / (1 + __builtin_expf(-gates[0]))};
  }

  // The first row reads the source and a update's last row writes its target, so decoding copies nothing.
  template <bool Whole> NOINLINE void run_strip(int column) const {
    const int dim = job_.key_dim, width = Whole ? kStrip : job_.value_dim - column;
    const auto stride_of = [&](const float* strip) { return strip == local_ ? kStrip : job_.value_dim; };
    const float* from = chain_.source(state_offset_ + column);
    if (!from) from = static_cast<float*>(memset(local_, 0, dim * kStrip * sizeof(float)));
    Floats recalled[2] = {};
    for (int at = 0, stride = stride_of(from); at < dim; ++at) {
      UNROLL for (int v = 0; v < 2; ++v) {
        recalled[v] = fma(splat(key(0)[at]), load(from + at * stride + v * kLanes, width - v * kLanes), recalled[v]);
      }
    }
    int row = 0;
    for (const StateUpdate& update : chain_) {
      float* const target = chain_.target(update, state_offset_ + column);
      for (int left = update.rows; left--; ++row) {
        float* const to = target && !left ? target : local_;
        advance(row, column, width, {from, stride_of(from), to, stride_of(to)}, recalled);
        from = to;
      }
    }
  }

  struct Move {
    const float* from;
    int from_stride;
    float* to;
    int to_stride;
  };

  INLINE void advance(int row, int column, int width, Move move, Floats* recalled) const {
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
