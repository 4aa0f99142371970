// The small operations between matmuls, each in one pass over its rows.
#pragma once

#include "simd.h"
#include "threads.h"

namespace trunkline {
namespace {

template <class Body> void for_each_row(int rows, Body body) {
  constexpr int kRowsPerTask = 16;  // fewer are not worth waking a thread for
  parallel_for(ceil_div(rows, kRowsPerTask), [&](int task) {
    for (int row = task * kRowsPerTask; row < min(rows, (task + 1) * kRowsPerTask); ++row) body(size_t(row));
  });
}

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

void gate(float* x, const float* gates, int rows, int width) {
  for_each_row(rows, [=](size_t row) {
    for (int at = 0; at < width; at += kLanes) {
      const size_t place = row * width + at;
      store(x + place, times_sigmoid(load(x + place, width - at), load(gates + place, width - at)), width - at);
    }
  });
}

void activate(const float* gate_up, int rows, int width, bool is_gelu, float* output) {
  for_each_row(rows, [=](size_t row) {
    const float *const gates = gate_up + 2 * row * width, *const ups = gates + width;
    for (int at = 0; at < width; at += kLanes) {
      const Floats x = load(gates + at, width - at);
      store(output + row * width + at, (is_gelu ? gelu(x) : silu(x)) * load(ups + at, width - at), width - at);
    }
  });
}

void add(float* x, const float* addend, int rows, int width, int addend_stride) {
  for_each_row(rows, [=](size_t row) {
    for (int at = 0; at < width; ++at) x[row * width + at] += addend[row * addend_stride + at];
  });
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

void rotate_and_store(float* qkv, const Rotation& rotation, const int32_t* slots, int rows, int query_heads, Pool pool,
                      float* queries) {
  const Heads heads{query_heads, pool.heads, pool.dim};
  const int dim = heads.dim, rotated = heads.query + heads.key_value;
  with_type(pool.dtype, [&](auto* type) {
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
        const int64_t place = (head * pool.slots + slots[row]) * dim;
        store_head(keys + place, start + (heads.query + head) * dim, dim);
        store_head(values + place, start + (rotated + head) * dim, dim);
      }
    });
  });
}

}  // namespace
}  // namespace trunkline
