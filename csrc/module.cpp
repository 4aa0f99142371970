// Python bindings. Tensors arrive as addresses, which costs a tenth of what DLPack would. The only caller,
// kernels/cpu/, checks their shapes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "attention/order.h"
#include "calls.h"
#include "quantize.h"
#include "threads.h"

namespace nb = nanobind;
using namespace trunkline;

namespace {

using Address = uintptr_t;
template <class T> T* at(Address address) { return reinterpret_cast<T*>(address); }

const nb::call_guard<nb::gil_scoped_release> unlocked;
const nb::keep_alive<1, 2> keep_first_argument;  // the tensors that a handle points into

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

// Copies between a pool, [planes, slots, head], and the tiers' layout, [tokens, planes, head]. It runs on the
// tiers' threads, so it does not use the kernels' thread pool.
void move_slots(Address pool, int64_t planes, int64_t pool_slots, int64_t head_bytes, Address slots, int64_t tokens,
                Address packed, bool into_pool) {
  const int32_t* const slot = at<int32_t>(slots);
  require(std::all_of(slot, slot + tokens, [=](int32_t each) { return 0 <= each && each < pool_slots; }),
          "a slot to copy is outside the pool");
  constexpr int64_t kTokensAtOnce = 16;  // so that both sides are touched in runs
  for (int64_t first = 0; first < tokens; first += kTokensAtOnce) {
    for (int64_t plane = 0; plane < planes; ++plane) {
      for (int64_t token = first; token < std::min(tokens, first + kTokensAtOnce); ++token) {
        char* inside = at<char>(pool) + (plane * pool_slots + slot[token]) * head_bytes;
        char* outside = at<char>(packed) + (token * planes + plane) * head_bytes;
        memcpy(into_pool ? inside : outside, into_pool ? outside : inside, head_bytes);
      }
    }
  }
}

// `rows` is an array with the address of each row of the weights that the matrix stacks.
void pack(Matrix& matrix, Address memory, Address rows, Dtype dtype) {
  matrix.memory = at<char>(memory);
  matrix.format->pack(matrix, at<const void* const>(rows), dtype);
}

const Format* find_format(const Variant& variant, const char* name, Dtype dtype) {
  const Format* format = variant.formats;
  while (format->name && (strcmp(format->name, name) || format->dtype != dtype)) ++format;
  return format->name ? format : nullptr;
}

void bind_weights(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::float32)
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16)
      .value("int8", Dtype::int8);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__",
           [](Matrix* self, const Variant& variant, const char* name, Dtype dtype, int outputs, int inputs,
              bool gated) {
             const Format* format = find_format(variant, name, dtype);
             require(format, "the CPU kernels have no such weight format");
             new (self) Matrix{format, outputs, inputs, gated, false, nullptr, {}};
           })
      .def("packed_bytes", [](const Matrix& self) { return self.format->packed_bytes(self); })
      .def("pack", pack, unlocked)
      .def("set_next", [](Matrix& self, const Matrix& next) { self.next = next.format->first_read(next); });
  nb::class_<calls::HeadMatrices>(module, "HeadMatrices").def(nb::init<Matrices>());
  nb::enum_<Activation::Kind>(module, "ActivationKind")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("clamped_silu", Activation::clamped_silu)
      .value("squared_relu", Activation::squared_relu);
  nb::class_<Activation>(module, "Activation").def(nb::init<Activation::Kind, float, float>());
  nb::class_<Experts>(module, "Experts").def(
      "__init__", [](Experts* self, Matrices gate, Matrices up, Matrices down, Activation activation, Address gate_bias,
                     Address up_bias, Address down_bias) {
        new (self) Experts{gate, up, down, activation, at<float>(gate_bias), at<float>(up_bias), at<float>(down_bias)};
      });
}

// Gives a buffer's memory away as an array, which is how a program's results outlive its next run.
nb::ndarray<nb::numpy, float> take(Buffer& buffer) {
  require(buffer.owned != nullptr, "the buffer holds no result");
  float* const data = buffer.owned.release();
  const nb::capsule owner(data, [](void* memory) noexcept { free(memory); });
  return {data, {size_t(buffer.rows), size_t(buffer.width)}, owner};
}

using SlotArray = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig>;
using ReadTuple = std::tuple<int, int, SlotArray, bool, std::optional<int>, int>;

void plan_attention(AttentionPlan* self, const std::vector<ReadTuple>& given, int rows, int query, int key_value,
                    int dim) {
  std::vector<Read> reads;
  for (const auto& [first_row, count, slots, causal, window, position] : given) {
    const int visible = causal && window ? std::min(*window, kNoWindow) : kNoWindow;
    reads.push_back({first_row, count, slots.data(), int(slots.size()), causal, visible, position});
  }
  new (self) AttentionPlan(reads, rows, {query, key_value, dim});
}

void add_chain(StateUpdatePlan& self, const std::vector<std::tuple<int, int, int, int, int>>& given) {
  std::vector<StateUpdate> chain;
  for (const auto& [first_row, rows, position, source, target] : given) {
    chain.push_back({first_row, rows, position, source, target});
  }
  self.add_chain(chain);
}

void bind_handles(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer")
      .def("__init__", [](Buffer* self, int width) { new (self) Buffer{width}; })
      .def(
          "__init__",
          [](Buffer* self, nb::handle, Address data, int rows, int width) {
            new (self) Buffer{width, rows, at<float>(data)};
          },
          keep_first_argument)
      .def("take", take);
  nb::class_<Indices>(module, "Indices")
      .def(nb::init<>())
      .def("fill", [](Indices& self, Address values, int count) { self.fill(at<int32_t>(values), count); });
  nb::class_<Pool>(module, "Pool").def(
      "__init__",
      [](Pool* self, nb::handle, Dtype dtype, Address keys, Address values, int heads, int64_t slots, int dim,
         Address key_scales, Address value_scales) {
        new (self) Pool{dtype, at<char>(keys), at<char>(values), heads, slots, dim, at<float>(key_scales),
                        at<float>(value_scales)};
      },
      keep_first_argument);
  nb::class_<States>(module, "States").def(
      "__init__",
      [](States* self, nb::handle, Address data, int slots, int64_t stride) {
        new (self) States{at<float>(data), slots, stride};
      },
      keep_first_argument);
  const auto assign = [](auto& self, const auto& other) { self = other; };
  nb::class_<AttentionPlan>(module, "AttentionPlan")
      .def(nb::init<>())
      .def("__init__", plan_attention)
      .def("assign", static_cast<void (*)(AttentionPlan&, const AttentionPlan&)>(assign));
  nb::class_<StateUpdatePlan>(module, "StateUpdatePlan")
      .def(nb::init<>())
      .def("add_chain", add_chain)
      .def("assign", static_cast<void (*)(StateUpdatePlan&, const StateUpdatePlan&)>(assign));
}

// Makes `program.NAME(arguments)` append that call. An absent operand is passed as None.
template <class... Arguments>
void bind_call(nb::class_<Program>& program, const char* name, void (*call)(const Variant&, Arguments...)) {
  const auto append = [call](Program& self, Arguments... arguments) {
    self.calls.push_back([=, variant = self.variant] { call(*variant, arguments...); });
  };
  program.def(name, append, (void(sizeof(Arguments)), nb::arg().none())...);
}

void bind_program(nb::module_& module) {
  nb::class_<Program> program(module, "Program");
  program.def(nb::init<const Variant*>()).def("run", &Program::run, unlocked);
  bind_call(program, "embed", calls::embed);
  bind_call(program, "linear", calls::linear);
  bind_call(program, "linear_by_head", calls::linear_by_head);
  bind_call(program, "mix_experts", calls::mix_experts);
  bind_call(program, "activate", calls::activate);
  bind_call(program, "add", calls::add);
  bind_call(program, "scale", calls::scale);
  bind_call(program, "gate", calls::gate);
  bind_call(program, "soft_cap", calls::soft_cap);
  bind_call(program, "select_columns", calls::select_columns);
  bind_call(program, "select_rows", calls::select_rows);
  bind_call(program, "concatenate", calls::concatenate);
  bind_call(program, "rms_norm", calls::rms_norm);
  bind_call(program, "rotation", calls::rotation);
  bind_call(program, "rotate_and_store", calls::rotate_and_store);
  bind_call(program, "rotate", calls::rotate);
  bind_call(program, "store_keys", calls::store_keys);
  bind_call(program, "attend", calls::attend);
  bind_call(program, "convolve", calls::convolve);
  bind_call(program, "delta_rule", calls::delta_rule);
  bind_call(program, "mamba_scan", calls::mamba_scan);
}

void sample(const Variant& variant, Address logits, int rows, int vocabulary, Address filters, Address tokens) {
  parallel_for(rows, [&](size_t row) {
    const Filters own = filters ? at<Filters>(filters)[row] : Filters{};
    at<int32_t>(tokens)[row] = variant.sample(at<float>(logits) + row * vocabulary, vocabulary, own);
  });
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // the variants are static, and so outlive the interpreter
  nb::class_<Variant>(module, "Variant")
      .def_ro("name", &Variant::name)
      .def("has_format",
           [](const Variant& self, const char* name, Dtype dtype) { return !!find_format(self, name, dtype); })
      .def("sample", sample, unlocked)
      .def("multiply_in_cache", [](const Variant& self, int repeats) { return self.multiply_in_cache(repeats); })
      .def("read_memory",
           [](const Variant& self, Address at, size_t bytes) { self.read_memory(::at<char>(at), bytes); });
  bind_weights(module);
  bind_handles(module);
  bind_program(module);
  bind_quantize(module);
  module.def("runnable_variants", runnable_variants, nb::rv_policy::reference);
  module.attr("ATTENTION_BLOCK_KEYS") = kBlockKeys;
  module.def("set_threads", set_threads);
  module.def("move_slots", move_slots, unlocked);
}
