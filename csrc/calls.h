// The calls that a program can hold. kernels/interface.py says what each computes.
#pragma once

#include <cmath>

#include "attention/plan.h"
#include "experts.h"
#include "program.h"

namespace trunkline::calls {

constexpr const char* kUnequalRows = "a kernel's operands have different numbers of rows";

inline void embed(const Variant&, const Matrix* table, const Indices* tokens, float scale, Buffer* out) {
  require(tokens->within(table->outputs), "a token is outside the vocabulary");
  table->format->embed(*table, tokens->values.data(), tokens->size(), out->resize(tokens->size()));
  if (scale != 1) std::for_each(out->data, out->row(out->rows), [=](float& x) { x *= scale; });
}

inline void linear(const Variant&, const Matrix* weight, const Buffer* x, bool gelu, Buffer* out) {
  const RowGroup all{weight, x->rows};
  weight->format->multiply({&all, 1, x->data, nullptr, out->resize(x->rows), gelu});
}

inline void mix_experts(const Variant& variant, const Experts* experts, const Buffer* x, const Buffer* logits,
                        int top_k, bool rescale, Buffer* out) {
  require(logits->rows == x->rows, kUnequalRows);
  experts->mix(variant, x->data, logits->data, x->rows, top_k, rescale, out->resize(x->rows));
}

inline void activate(const Variant& variant, const Buffer* x, bool gelu, Buffer* out) {
  variant.activate(x->data, x->rows, out->width, gelu, out->resize(x->rows));
}

inline void add(const Variant& variant, Buffer* x, const Buffer* addend, bool is_vector) {
  require(is_vector || addend->rows == x->rows, kUnequalRows);
  variant.add(x->data, addend->data, x->rows, x->width, is_vector ? 0 : x->width);
}

inline void select_rows(const Variant&, const Buffer* x, const Indices* rows, Buffer* out) {
  require(rows->within(x->rows), "a selected row is not in the step");
  float* to = out->resize(rows->size());
  for (int row : rows->values) to = std::copy_n(x->row(row), x->width, to);
}

inline void concatenate(const Variant&, std::vector<Buffer*> parts, Buffer* out) {
  for (const Buffer* part : parts) require(part->rows == parts[0]->rows, kUnequalRows);
  float* to = out->resize(parts[0]->rows);
  for (int row = 0; row < out->rows; ++row) {
    for (const Buffer* part : parts) to = std::copy_n(part->row(row), part->width, to);
  }
}

inline void rms_norm(const Variant& variant, Buffer* residual, const Buffer* update, const Buffer* weight, float eps,
                     Buffer* out) {
  require(!update || update->rows == residual->rows, kUnequalRows);
  variant.rms_norm(residual->data, update ? update->data : nullptr, weight->data, eps, residual->rows, residual->width,
                   out->resize(residual->rows));
}

inline void rotation(const Variant&, const Indices* positions, const Buffer* frequencies, float gain, Buffer* out) {
  const int pairs = frequencies->width;
  out->resize(positions->size());
  for (int row = 0; row < out->rows; ++row) {
    for (int pair = 0; pair < pairs; ++pair) {
      const float angle = positions->values[row] * frequencies->data[pair];
      out->row(row)[pair] = std::cos(angle) * gain;
      out->row(row)[pairs + pair] = std::sin(angle) * gain;
    }
  }
}

inline void rotate_and_store(const Variant& variant, Buffer* qkv, const Buffer* angles, const Buffer* query_norm,
                             const Buffer* key_norm, float eps, const Indices* slots, Pool pool, Buffer* queries) {
  require(slots->size() == qkv->rows && (!angles || angles->rows == qkv->rows), kUnequalRows);
  require(slots->most < pool.slots, "a slot to write is outside the pool");
  const auto data = [](const Buffer* buffer) { return buffer ? buffer->data : nullptr; };
  const Rotation rotation{data(angles), angles ? angles->width : 0, data(query_norm), data(key_norm), eps};
  variant.rotate_and_store(qkv->data, rotation, slots->values.data(), qkv->rows, queries->width / pool.dim, pool,
                           queries->resize(qkv->rows));
}

inline void attend(const Variant& variant, const Buffer* queries, Pool pool, const AttentionPlan* plan,
                   float score_divisor, const Buffer* gate, Buffer* out) {
  require(!gate || gate->rows == queries->rows, kUnequalRows);
  require(plan->fits(queries->rows, queries->width, pool), "the attention plan is for other rows, heads or slots");
  plan->run(variant, pool, queries->data, score_divisor, out->resize(queries->rows));
  if (gate) variant.gate(out->data, gate->data, out->rows, out->width);
}

inline void convolve(const Variant& variant, const Buffer* x, const Buffer* weight, States tails,
                     const StateUpdatePlan* plan, bool gated, Buffer* out) {
  const Convolution job{x->data, weight->data, weight->rows, weight->width, gated, out->resize(x->rows)};
  variant.convolve(job, plan->over(tails, x->rows));
}

inline void delta_rule(const Variant& variant, const Buffer* qkv, const Buffer* gates, const Buffer* z,
                       const Buffer* decay_rate, const Buffer* decay_bias, const Buffer* norm, float eps, int key_heads,
                       int key_dim, bool tiled_heads, States states, const StateUpdatePlan* plan, Buffer* out) {
  require(gates->rows == qkv->rows && z->rows == qkv->rows, kUnequalRows);
  const int value_heads = decay_rate->width, value_dim = norm->width;
  variant.delta_rule({qkv->data, gates->data, z->data, decay_rate->data, decay_bias->data, norm->data, eps, key_heads,
                      key_dim, value_heads, value_dim, tiled_heads, out->resize(z->rows)},
                     plan->over(states, z->rows));
}

}  // namespace trunkline::calls
