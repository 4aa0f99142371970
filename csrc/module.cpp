// Python bindings. Tensors arrive as addresses, which costs a tenth of what DLPack would on each of a
// step's hundreds of calls; kernels/cpu.py, the only caller, answers for their shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "api.h"
#include "attention/plan.h"
#include "experts.h"
#include "threads.h"

namespace nb = nanobind;
using namespace trunkline;

namespace {

using Address = uintptr_t;
template <class T> T* at(Address address) { return reinterpret_cast<T*>(address); }

// Best first.
std::vector<const Variant*> runnable_variants() {
  std::vector<const Variant*> variants;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
    if (__builtin_cpu_supports("avx512bf16")) variants.push_back(&avx512_bf16);
    variants.push_back(&avx512_vnni);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) variants.push_back(&avx2);
#endif
  variants.push_back(&portable);
  return variants;
}

// Copies between a pool, [planes, slots, row], and rows laid out [tokens, planes, row]. It runs on the
// tiers' threads, so it leaves the kernels' pool alone.
void move_slots(Address pool, int64_t planes, int64_t pool_slots, int64_t row_bytes, Address slots, int64_t tokens,
               Address rows, bool into_pool) {
  constexpr int64_t kTokensAtOnce = 16;  // so that both sides are touched in runs
  for (int64_t first = 0; first < tokens; first += kTokensAtOnce) {
    for (int64_t plane = 0; plane < planes; ++plane) {
      for (int64_t token = first; token < std::min(tokens, first + kTokensAtOnce); ++token) {
        char* pooled = at<char>(pool) + (plane * pool_slots + at<int32_t>(slots)[token]) * row_bytes;
        char* packed = at<char>(rows) + (token * planes + plane) * row_bytes;
        memcpy(into_pool ? pooled : packed, into_pool ? packed : pooled, row_bytes);
      }
    }
  }
}

void bind_records(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::float32)
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16);
  nb::class_<Heads>(module, "Heads").def(nb::init<int, int, int>());
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, Dtype dtype, bool int8, int outputs, int inputs, bool gated) {
        new (self) Matrix{dtype, int8, outputs, inputs, gated, false, nullptr, {}};
      })
      .def("place", [](Matrix& self, Address memory) { self.memory = at<char>(memory); });
  nb::class_<Experts>(module, "Experts").def(nb::init<std::vector<Matrix>, std::vector<Matrix>>());
  nb::class_<AttentionPlan>(module, "AttentionPlan")
      .def("__init__", [](AttentionPlan* self, Address reads, int count, Address slots, int rows, Heads heads) {
        new (self) AttentionPlan(at<Read>(reads), count, at<int32_t>(slots), rows, heads);
      });
}

const nb::call_guard<nb::gil_scoped_release> unlocked;

void bind_matmuls(nb::class_<Variant>& variant) {
  variant
      .def("packed_bytes", [](const Variant& self, const Matrix& matrix) { return self.packed_bytes(matrix); })
      .def("link", [](const Variant& self, Matrix& matrix, const Matrix& next) { matrix.next = self.start(next); })
      .def(
          "pack",
          [](const Variant& self, Matrix& matrix, Address source, Address up_source, Dtype dtype) {
            self.pack(matrix, at<void>(source), at<void>(up_source), dtype);
          },
          unlocked)
      .def("embed", [](const Variant& self, const Matrix& matrix, Address tokens, int rows,
                       Address output) { self.embed(matrix, at<int32_t>(tokens), rows, at<float>(output)); })
      .def(
          "linear",
          [](const Variant& self, const Matrix& matrix, Address input, int rows, bool gelu, Address output) {
            const RowGroup all{&matrix, rows};
            self.linear({&all, 1, at<float>(input), nullptr, at<float>(output), gelu});
          },
          unlocked)
      .def(
          "mix_experts",
          [](const Variant& self, const Experts& experts, Address input, Address logits, int rows, int top_k,
             bool rescale, Address output) {
            experts.mix(self, at<float>(input), at<float>(logits), rows, top_k, rescale, at<float>(output));
          },
          unlocked);
}

void bind_recurrences(nb::class_<Variant>& variant) {
  variant
      .def(
          "convolve",
          [](const Variant& self, Address updates, Address chain_starts, int chains, Address tails, int64_t slot_stride,
             Address input, Address weight, int taps, int channels, bool gated, Address output) {
            self.convolve({at<float>(input), at<float>(weight), taps, channels, gated, at<float>(output)},
                          {at<StateUpdate>(updates), at<int32_t>(chain_starts), chains, at<float>(tails), slot_stride});
          },
          unlocked)
      .def(
          "delta_rule",
          [](const Variant& self, Address updates, Address chain_starts, int chains, Address states,
             int64_t slot_stride, Address qkv, Address gates, Address z, Address decay_rate, Address decay_bias,
             Address norm, float eps, int key_heads, int key_dim, int value_heads, int value_dim, Address output) {
            self.delta_rule(
                {at<float>(qkv), at<float>(gates), at<float>(z), at<float>(decay_rate), at<float>(decay_bias),
                 at<float>(norm), eps, key_heads, key_dim, value_heads, value_dim, at<float>(output)},
                {at<StateUpdate>(updates), at<int32_t>(chain_starts), chains, at<float>(states), slot_stride});
          },
          unlocked);
}

void bind_others(nb::class_<Variant>& variant) {
  variant
      .def("rms_norm",
           [](const Variant& self, Address residual, Address update, Address weight, float eps, int rows, int width,
              Address output) {
             self.rms_norm(at<float>(residual), at<float>(update), at<float>(weight), eps, rows, width,
                           at<float>(output));
           })
      .def("rotate_and_store",
           [](const Variant& self, Address qkv, Address angles, int turned, Address query_norm, Address key_norm,
              float eps, Address slots, int rows, int query_heads, int kv_heads, int dim, Dtype dtype, Address keys,
              Address values, int64_t pool_slots) {
             const Rotation rotation{at<float>(angles), turned, at<float>(query_norm), at<float>(key_norm), eps};
             self.rotate_and_store(at<float>(qkv), rotation, at<int32_t>(slots), rows, {query_heads, kv_heads, dim},
                                   {dtype, at<char>(keys), at<char>(values), pool_slots});
           })
      .def("gate", [](const Variant& self, Address x, Address gates, int rows,
                      int width) { self.gate(at<float>(x), at<float>(gates), rows, width); })
      .def(
          "attend",
          [](const Variant& self, AttentionPlan& plan, Address queries, int64_t query_stride, float score_divisor,
             Dtype dtype, Address keys, Address values, int64_t pool_slots, Address output) {
            plan.run(self, {dtype, at<char>(keys), at<char>(values), pool_slots}, at<float>(queries), query_stride,
                     score_divisor, at<float>(output));
          },
          unlocked)
      .def(
          "sample",
          [](const Variant& self, Address logits, int rows, int vocabulary, Address filters, Address tokens) {
            parallel_for(rows, [&](int row) {
              at<int32_t>(tokens)[row] = self.sample(at<float>(logits) + size_t(row) * vocabulary, vocabulary,
                                                     filters ? at<Filters>(filters)[row] : Filters{});
            });
          },
          unlocked);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // the variants are static, and so outlive the interpreter
  bind_records(module);
  nb::class_<Variant> variant(module, "Variant");
  variant.def_ro("name", &Variant::name);
  bind_matmuls(variant);
  bind_recurrences(variant);
  bind_others(variant);
  variant.def("multiply_in_cache", [](const Variant& self, int repeats) { return self.multiply_in_cache(repeats); });
  variant.def("read_memory",
              [](const Variant& self, Address memory, size_t bytes) { self.read_memory(at<char>(memory), bytes); });
  module.def("runnable_variants", runnable_variants, nb::rv_policy::reference);
  module.def("set_threads", set_threads);
  module.def("move_slots", move_slots, unlocked);
}
