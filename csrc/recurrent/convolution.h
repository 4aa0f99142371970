// A short causal convolution, whose state is its last inputs.
#pragma once

#include "recurrent/chain.h"

namespace trunkline {
namespace {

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
        Floats sum = job.bias ? part(job.bias + first, 0) : Floats{};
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

}  // namespace
}  // namespace trunkline
