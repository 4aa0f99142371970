// Chooses a token from one row of logits, without sorting the vocabulary.
#pragma once

#include "simd.h"
#include "threads.h"

namespace trunkline {
namespace {

// Each token's probability, as a share of the likeliest one's.
struct TokenWeights {
  const Floats* weights;
  int vectors;

  template <bool Count> float total_from(float floor) const {
    Floats totals[4] = {};
    for (int v = 0; v < vectors; v += 4) {
      UNROLL for (int part = 0; part < 4; ++part) {
        const Floats weight = weights[v + part];
        totals[part] += weight >= floor ? (Count ? splat(1) : weight) : Floats{};
      }
    }
    return lane_sum(totals[0] + totals[1] + (totals[2] + totals[3]));
  }

  // The highest floor that keeps `wanted`. Positive floats are ordered as their bits, so those are bisected.
  template <bool Count> float floor_keeping(float wanted) const {
    uint32_t low = 0, high = 0x3f800000;
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      if (total_from<Count>(read<float>(&middle)) >= wanted) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return read<float>(&low);
  }

  int32_t choose(float floor, float uniform) const {
    const auto kept = [&](int v) { return weights[v] >= floor ? weights[v] : Floats{}; };
    double total = 0;
    for (int v = 0; v < vectors; ++v) total += lane_sum(kept(v));
    double left = total * uniform;
    int v = 0;
    while (left >= lane_sum(kept(v))) left -= lane_sum(kept(v++));
    int chosen = 0;
    for (int lane = 0; lane < kLanes && left >= 0; ++lane) {
      if (kept(v)[lane] > 0) chosen = lane;
      left -= kept(v)[lane];
    }
    return v * kLanes + chosen;
  }
};

int32_t sample(const float* logits, int vocabulary, const Filters& filters) {
  const auto vector_at = [=](int at) {
    return lane_numbers() < vocabulary - at ? load(logits + at, vocabulary - at) : splat(-__builtin_inff());
  };
  Floats most = vector_at(0), broken{};
  for (int at = 0; at < vocabulary; at += kLanes) {
    const Floats x = vector_at(at);
    most = max(most, x);
    broken = x == x ? broken : splat(1);
  }
  const float best = lane_max(most);
  if (lane_sum(broken) > 0 || !__builtin_isfinite(best)) return -1;
  if (filters.temperature == 0) {
    int token = 0;
    while (logits[token] != best) ++token;
    return token;
  }

  const int vectors = round_up(ceil_div(vocabulary, kLanes), 4);
  Floats* const stored = reinterpret_cast<Floats*>(scratch(vectors * sizeof(Floats)));
  const float sharpness = kLog2E / min(max(filters.temperature, 1e-30f), 1e30f);
  for (int v = 0; v < vectors; ++v) stored[v] = exp2((vector_at(v * kLanes) - best) * sharpness);
  const TokenWeights weights{stored, vectors};
  float floor = filters.top_k > 0 ? weights.floor_keeping<true>(filters.top_k) : 0;
  if (filters.top_p < 1) floor = weights.floor_keeping<false>(filters.top_p * weights.total_from<false>(floor));
  return weights.choose(max(floor, filters.min_p), filters.uniform);
}

}  // namespace
}  // namespace trunkline
