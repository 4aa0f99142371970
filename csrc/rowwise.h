// The small operations between matmuls, each in one pass over its rows.
#pragma once

#include "attention/int8_rows.h"
#include "simd.h"
#include "threads.h"

namespace trunkline {
namespace {

void rms_norm(float* residual, const float* update, const float* weight, float eps, int rows, int width,
              float* output) {
  for_each_row(rows, [=](size_t row) {
    float* const stream = residual + row * width;
    Floats squares{};
    for (int at = 0; at < width; at += kLanes) {
      Floats x = load(stream + at, width - at);
      if (update) store(stream + at, x += load(update + row * width + at, width - at), width - at);
      squares += x * x;
    }
    const float inverse = 1 / __builtin_sqrtf(lane_sum(squares) / width + eps);
    for (int at = 0; at < width; at += kLanes) {
      const int left = width - at;
      store(output + row * width + at, load(stream + at, left) * inverse * load(weight + at, left), left);
    }
  });
}

INLINE float sum_of_squares(const float* x, int count) {
  Floats squares{};
  for (int at = 0; at < count; at += kLanes) squares += load(x + at, count - at) * load(x + at, count - at);
  return lane_sum(squares);
}

INLINE void normalize(float* head, const float* weight, float eps, int dim) {
  const float inverse = 1 / __builtin_sqrtf(sum_of_squares(head, dim) / dim + eps);
  for (int at = 0; at < dim; at += kLanes) {
    store(head + at, load(head + at, dim - at) * inverse * load(weight + at, dim - at), dim - at);
  }
}

void gate(float* x, const float* gates, int rows, int width, bool is_one_gate) {
  for_each_row(rows, [=](size_t row) {
    for (int at = 0; at < width; at += kLanes) {
      const size_t place = row * width + at;
      const Floats by = is_one_gate ? splat(gates[row]) : load(gates + place, width - at);
      store(x + place, times_sigmoid(load(x + place, width - at), by), width - at);
    }
  });
}

// Both `min` and `max` keep a NaN in their second operand.
void activate(const float* gates, const float* ups, int width, Activation activation, float* output) {
  const auto apply = [=](auto function) {
    for (int at = 0; at < width; at += kLanes) {
      store(output + at, function(load(gates + at, width - at), load(ups + at, width - at)), width - at);
    }
  };
  switch (activation.kind) {
    case Activation::silu:
      return apply([](Floats gate, Floats up) { return silu(gate) * up; });
    case Activation::gelu:
      return apply([](Floats gate, Floats up) { return gelu(gate) * up; });
    case Activation::squared_relu:
      return apply([](Floats, Floats up) { return max(Floats{}, up) * max(Floats{}, up); });
    case Activation::clamped_silu:
      return apply([limit = splat(activation.limit), activation](Floats gate, Floats up) {
        gate = min(limit, gate);
        return times_sigmoid(gate, gate * activation.sharpness) * (max(-limit, min(limit, up)) + 1);
      });
  }
}

// tanh(y) is 2 * sigmoid(2 * y) - 1.
void soft_cap(float* x, int rows, int width, float cap) {
  parallel_for(rows, [=](size_t row) {
    float* const start = x + row * width;
    for (int at = 0; at < width; at += kLanes) {
      store(start + at, times_sigmoid(splat(2 * cap), load(start + at, width - at) * (2 / cap)) - cap, width - at);
    }
  });
}

void add(float* x, const float* addend, int width) {
  for (int at = 0; at < width; ++at) x[at] += addend[at];
}

INLINE void rotate(float* head, const float* rotation, int half) {
  for (int at = 0; at < half; at += kLanes) {
    const int left = half - at;
    const Floats cos = load(rotation + at, left), sin = load(rotation + half + at, left);
    const Floats low = load(head + at, left), high = load(head + half + at, left);
    store(head + at, low * cos - high * sin, left);
    store(head + half + at, high * cos + low * sin, left);
  }
}

template <class T> INLINE void store_head(T* to, const float* head, int dim) {
  for (int at = 0; at < dim; at += kLanes) store(to + at, load(head + at, dim - at), dim - at);
}

// Writes a key or a value to one of a pool's `planes`.
template <class T>
INLINE void store_in_pool(const float* x, T* planes, const float* channel_scales, const Pool& pool, int head,
                          int slot) {
  const int dim = pool.dim;
  T* const row = planes + (head * pool.slots + slot) * row_elements<T>(dim);
  if constexpr (kIsInt8<T>) {
    encode_head(x, channel_scales + head * dim, dim, reinterpret_cast<float*>(scratch(dim * sizeof(float))), row);
  } else {
    store_head(row, x, dim);
  }
}

void rotate_and_store(float* qkv, const Rotation& rotation, const int32_t* slots, int rows, int query_heads, Pool pool,
                      float* queries) {
  const Heads heads{query_heads, pool.heads, pool.dim};
  const int dim = heads.dim, rotated = heads.query + heads.key_value;
  with_pool_type(pool, [&](auto* type) {
    const auto keys = reinterpret_cast<decltype(type)>(pool.keys),
               values = reinterpret_cast<decltype(type)>(pool.values);
    for_each_row(rows, [&](size_t row) {
      float* const start = qkv + row * (rotated + heads.key_value) * dim;
      for (int head = 0; head < rotated; ++head) {
        const float* const norm = head < heads.query ? rotation.query_norm : rotation.key_norm;
        if (norm) normalize(start + head * dim, norm, rotation.eps, dim);
        rotate(start + head * dim, rotation.angles + row * rotation.turned, rotation.turned / 2);
      }
      store_head(queries + row * heads.query * dim, start, heads.query * dim);
      if (slots[row] < 0) return;
      for (int head = 0; head < heads.key_value; ++head) {
        store_in_pool(start + (heads.query + head) * dim, keys, pool.key_channel_scales, pool, head, slots[row]);
        if (rotation.value_norm) normalize(start + (rotated + head) * dim, rotation.value_norm, rotation.eps, dim);
        store_in_pool(start + (rotated + head) * dim, values, pool.value_channel_scales, pool, head, slots[row]);
      }
    });
  });
}

void rotate_heads(float* x, const Rotation& rotation, int rows, int heads, int dim) {
  for_each_row(rows, [&](size_t row) {
    for (float* head = x + row * heads * dim; head < x + (row + 1) * heads * dim; head += dim) {
      if (rotation.query_norm) normalize(head, rotation.query_norm, rotation.eps, dim);
      rotate(head, rotation.angles + row * rotation.turned, rotation.turned / 2);
    }
  });
}

void store_keys(const float* x, const int32_t* slots, int rows, Pool pool) {
  with_pool_type(pool, [&](auto* type) {
    const auto keys = reinterpret_cast<decltype(type)>(pool.keys);
    for_each_row(rows, [&](size_t row) {
      if (slots[row] >= 0) store_in_pool(x + row * pool.dim, keys, pool.key_channel_scales, pool, 0, slots[row]);
    });
  });
}

}  // namespace
}  // namespace trunkline
