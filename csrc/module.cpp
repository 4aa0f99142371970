// Python bindings. Tensors arrive as addresses, which costs a tenth of what DLPack would on each of a
// step's hundreds of calls; kernels/cpu.py, the only caller, answers for their shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "api.h"
#include "attention_plan.h"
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
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw")) variants.push_back(&avx512_bf16);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) variants.push_back(&avx2);
#endif
  variants.push_back(&portable);
  return variants;
}

// Copies between a pool, [planes, slots, row], and rows laid out [tokens, planes, row]. It runs on the
// tiers' threads, so it leaves the kernels' pool alone.
void move_rows(Address pool, int64_t planes, int64_t pool_slots, int64_t row_bytes, Address slots, int64_t tokens,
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
      .def("__init__", [](Matrix* self, Dtype dtype, int outputs, int inputs, bool gated) {
        new (self) Matrix{dtype, outputs, inputs, gated, nullptr};
      })
      .def("place", [](Matrix& self, Address memory) { self.memory = at<char>(memory); });
  nb::class_<AttentionPlan>(module, "AttentionPlan")
      .def("__init__", [](AttentionPlan* self, Address reads, int count, Address slots, int rows, Heads heads) {
        new (self) AttentionPlan(at<Read>(reads), count, at<int32_t>(slots), rows, heads);
      });
}

void bind_variant(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Variant>(module, "Variant")
      .def_ro("name", &Variant::name)
      .def("packed_bytes", [](const Variant& self, const Matrix& matrix) { return self.packed_bytes(matrix); })
      .def(
          "pack",
          [](const Variant& self, const Matrix& matrix, Address source, Dtype dtype, int half) {
            self.pack(matrix, at<void>(source), dtype, half);
          },
          unlocked)
      .def("embed", [](const Variant& self, const Matrix& matrix, Address tokens, int rows,
                       Address output) { self.embed(matrix, at<int32_t>(tokens), rows, at<float>(output)); })
      .def(
          "linear",
          [](const Variant& self, const Matrix& matrix, Address input, int rows, Address output) {
            self.linear(matrix, at<float>(input), rows, at<float>(output));
          },
          unlocked)
      .def("rms_norm",
           [](const Variant& self, Address residual, Address update, Address weight, float eps, int rows, int width,
              Address output) {
             self.rms_norm(at<float>(residual), at<float>(update), at<float>(weight), eps, rows, width,
                           at<float>(output));
           })
      .def("rotate_and_store",
           [](const Variant& self, Address qkv, Address rotation, Address slots, int rows, int query_heads,
              int kv_heads, int dim, Dtype dtype, Address keys, Address values, int64_t pool_slots) {
             self.rotate_and_store(at<float>(qkv), at<float>(rotation), at<int32_t>(slots), rows,
                                   {query_heads, kv_heads, dim}, {dtype, at<char>(keys), at<char>(values), pool_slots});
           })
      .def(
          "attend",
          [](const Variant& self, AttentionPlan& plan, Address queries, int64_t query_stride, Dtype dtype, Address keys,
             Address values, int64_t pool_slots, Address output) {
            plan.run(self, {dtype, at<char>(keys), at<char>(values), pool_slots}, at<float>(queries), query_stride,
                     at<float>(output));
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
  bind_variant(module);
  module.def("runnable_variants", runnable_variants, nb::rv_policy::reference);
  module.def("set_threads", set_threads);
  module.def("move_rows", move_rows, nb::call_guard<nb::gil_scoped_release>());
}
