// The calls that a program can hold. kernels/interface.py says what each computes.
#pragma once

#include <cmath>

#include "attention/plan.h"
#include "experts.h"
#include "program.h"
#include "threads.h"

namespace trunkline::calls {

struct HeadMatrices {
  Matrices matrices;
};

constexpr const char* kUnequalRows = "a kernel's operands have different numbers of rows";

inline const float* data_of(const Buffer* optional) { return optional ? optional->data : nullptr; }

inline void embed(const Variant&, const Matrix* table, const Indices* tokens, Buffer* out) {
  require(tokens->within(table->outputs), "a token is outside the vocabulary");
  table->format->embed(*table, tokens->values.data(), tokens->size(), out->resize(tokens->size()));
}

inline void linear(const Variant&, const Matrix* weight, const Buffer* x, bool gelu, Buffer* out) {
  const RowGroup all{weight, x->rows};
  weight->format->multiply({&all, 1, x->data, nullptr, out->resize(x->rows), gelu});
}

// A matmul wants each weight's rows together, so heads are gathered before it and put back after.
inline void linear_by_head(const Variant&, const HeadMatrices* weights, const Buffer* x, int kept, Buffer* out) {
  const Matrices& matrices = weights->matrices;
  const size_t rows = x->rows, heads = matrices.size(), inputs = matrices[0].inputs, outputs = matrices[0].outputs;
  const size_t dim = x->width / heads;
  thread_local std::vector<float> memory;
  memory.resize(std::max(memory.size(), heads * rows * (inputs + outputs)));
  float *const gathered = memory.data(), *const products = gathered + heads * rows * inputs;
  for_each_row(rows, [&](size_t row) {
    for (size_t head = 0; head < heads; ++head) {
      std::copy_n(x->row(row) + (head + 1) * dim - inputs, inputs, gathered + (head * rows + row) * inputs);
    }
  });
  std::vector<RowGroup> groups;
  for (const Matrix& matrix : matrices) groups.push_back({&matrix, x->rows});
  matrices[0].format->multiply({groups.data(), int(heads), gathered, nullptr, products, false});
  out->resize(rows);
  for_each_row(rows, [&](size_t row) {
    float* to = out->row(row);
    for (size_t head = 0; head < heads; ++head) {
      to = std::copy_n(x->row(row) + head * dim, kept, to);
      to = std::copy_n(products + (head * rows + row) * outputs, outputs, to);
    }
  });
}

inline void mix_experts(const Variant& variant, const Experts* experts, const Buffer* x, const Buffer* logits,
                        int top_k, bool rescale, const Buffer* scales, const Buffer* sigmoid_bias, int groups,
                        int top_groups, Buffer* out) {
  require(logits->rows == x->rows, kUnequalRows);
  const Routing routing{top_k, rescale, data_of(scales), data_of(sigmoid_bias), groups, top_groups};
  experts->mix(variant, x->data, logits->data, x->rows, routing, out->resize(x->rows));
}

inline void activate(const Variant& variant, const Buffer* x, Activation activation, Buffer* out) {
  out->resize(x->rows);
  for_each_row(x->rows, [&](size_t row) {
    variant.activate(x->row(row), x->row(row + 1) - out->width, out->width, activation, out->row(row));
  });
}

inline void add(const Variant& variant, Buffer* x, const Buffer* addend, bool is_vector) {
  require(is_vector || addend->rows == x->rows, kUnequalRows);
  for_each_row(x->rows, [&](size_t row) { variant.add(x->row(row), addend->row(is_vector ? 0 : row), x->width); });
}

inline void scale(const Variant&, Buffer* x, float factor) {
  for_each_row(x->rows, [=](size_t row) {
    std::for_each(x->row(row), x->row(row + 1), [=](float& element) { element *= factor; });
  });
}

inline void gate(const Variant& variant, Buffer* x, const Buffer* gates) {
  require(gates->rows == x->rows, kUnequalRows);
  variant.gate(x->data, gates->data, x->rows, x->width, gates->width == 1);
}

inline void soft_cap(const Variant& variant, Buffer* x, float cap) {
  variant.soft_cap(x->data, x->rows, x->width, cap);
}

inline void select_columns(const Variant&, const Buffer* x, int first, Buffer* out) {
  out->resize(x->rows);
  for_each_row(x->rows, [=](size_t row) { std::copy_n(x->row(row) + first, out->width, out->row(row)); });
}

inline void select_rows(const Variant&, const Buffer* x, const Indices* rows, Buffer* out) {
  require(rows->within(x->rows), "a selected row is not in the step");
  float* to = out->resize(rows->size());
  for (int row : rows->values) to = std::copy_n(x->row(row), x->width, to);
}

inline void concatenate(const Variant&, std::vector<Buffer*> parts, Buffer* out) {
  for (const Buffer* part : parts) require(part->rows == parts[0]->rows, kUnequalRows);
  out->resize(parts[0]->rows);
  for_each_row(out->rows, [&](size_t row) {
    float* to = out->row(row);
    for (const Buffer* part : parts) to = std::copy_n(part->row(row), part->width, to);
  });
}

inline void rms_norm(const Variant& variant, Buffer* residual, const Buffer* update, const Buffer* weight, float eps,
                     Buffer* out) {
  require(!update || update->rows == residual->rows, kUnequalRows);
  variant.rms_norm(residual->data, data_of(update), weight->data, eps, residual->rows, residual->width,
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
                             const Buffer* key_norm, const Buffer* value_norm, float eps, const Indices* slots,
                             Pool pool, Buffer* queries) {
  require(slots->size() == qkv->rows && (!angles || angles->rows == qkv->rows), kUnequalRows);
  require(slots->most < pool.slots, "a slot to write is outside the pool");
  const int turned = angles ? angles->width : 0;
  const Rotation rotation{data_of(angles), turned, data_of(query_norm), data_of(key_norm), data_of(value_norm), eps};
  variant.rotate_and_store(qkv->data, rotation, slots->values.data(), qkv->rows, queries->width / pool.dim, pool,
                           queries->resize(qkv->rows));
}

inline void rotate(const Variant& variant, Buffer* x, const Buffer* angles, int dim, const Buffer* norm, float eps) {
  require(angles->rows == x->rows, kUnequalRows);
  const Rotation rotation{angles->data, angles->width, data_of(norm), nullptr, nullptr, eps};
  variant.rotate_heads(x->data, rotation, x->rows, x->width / dim, dim);
}

inline void store_keys(const Variant& variant, const Buffer* x, const Indices* slots, Pool pool) {
  require(slots->size() == x->rows, kUnequalRows);
  require(slots->most < pool.slots, "a slot to write is outside the pool");
  variant.store_keys(x->data, slots->values.data(), x->rows, pool);
}

inline void attend(const Variant& variant, const Buffer* queries, Pool pool, const AttentionPlan* plan,
                   float score_divisor, const Buffer* sinks, Buffer* out) {
  require(plan->fits(queries->rows, queries->width, pool), "the attention plan is for other rows, heads or slots");
  plan->run(variant, pool, queries->data, score_divisor, data_of(sinks), out->resize(queries->rows));
}

inline void convolve(const Variant& variant, const Buffer* x, const Buffer* weight, const Buffer* bias, States tails,
                     const StateUpdatePlan* plan, bool gated, Buffer* out) {
  const Convolution job{x->data, weight->data, data_of(bias), weight->rows, weight->width, gated, out->resize(x->rows)};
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

inline void mamba_scan(const Variant& variant, const Buffer* xbc, const Buffer* steps, const Buffer* z,
                       const Buffer* decay_rate, const Buffer* step_bias, const Buffer* skip, const Buffer* norm,
                       float eps, float least_step, float most_step, int groups, int state_dim, States states,
                       const StateUpdatePlan* plan, Buffer* out) {
  require(steps->rows == xbc->rows && z->rows == xbc->rows, kUnequalRows);
  const int heads = steps->width, head_dim = z->width / heads;
  variant.mamba_scan({xbc->data, steps->data, z->data, decay_rate->data, step_bias->data, skip->data, norm->data, eps,
                      least_step, most_step, heads, head_dim, groups, state_dim, out->resize(z->rows)},
                     plan->over(states, z->rows), z->rows);
}

}  // namespace trunkline::calls
