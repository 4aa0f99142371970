// The table of weight formats. A new format is a way to lay out panels, or a GGUF type, and one line here.
#pragma once

#include "matmul/blocks/group_kernels.h"
#include "matmul/blocks/matmul.h"
#include "matmul/matmul.h"

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
#include "matmul/blocks/pair_kernels.h"
#define HAS_PAIR_KERNELS
#endif

namespace trunkline {
namespace {

template <class Weights> constexpr Format format(const char* name, Dtype dtype) {
  return {
      name,
      dtype,
      [](const Matrix& matrix) { return Weights{matrix}.bytes(); },
      [](const Matrix& matrix) { return Weights{matrix}.first_read(); },
      [](Matrix& matrix, const void* const* rows, Dtype source) {
        matrix.centered =
            with_type(source, [&](auto* type) { return Weights{matrix}.pack(rows_of(matrix, rows, type)); });
      },
      [](const Matrix& matrix, const int32_t* tokens, int rows, float* output) {
        const Weights table{matrix};
        parallel_for(rows, [&](size_t row) { table.unpack(tokens[row], output + row * matrix.inputs); });
      },
      [](const Matmul& job) { multiply(job, Weights{*job.groups[0].matrix}); },
  };
}

template <class T> using FloatPanels = Panels<typename Arithmetic<T>::Weights>;
template <class T>
using Int8Panels = Panels<typename Arithmetic<T>::Int8Weights, Int8<typename Arithmetic<T>::Int8Weights>>;

template <class Kernels> constexpr Format block_format(const char* name, Dtype dtype) {
  using Weights = BlockPanels<typename Kernels::Type>;
  return {
      name,
      dtype,
      [](const Matrix& matrix) { return Weights{matrix}.bytes(); },
      [](const Matrix& matrix) { return Weights{matrix}.first_read(); },
      [](Matrix& matrix, const void* const* rows, Dtype) { Weights{matrix}.pack(rows); },
      [](const Matrix& matrix, const int32_t* tokens, int rows, float* output) {
        parallel_for(rows, [&](size_t row) { read_row(Weights{matrix}, tokens[row], output + row * matrix.inputs); });
      },
      [](const Matmul& job) { BlockProduct<Kernels>(job).compute(); },
  };
}

template <class Type> using FloatKernels = GroupKernels<Type, FloatGroupDot<Type::kGroupWeights>>;
template <class Type>
struct ByteKernels : GroupKernels<Type, ByteGroupDot<Type::kGroupWeights, (Type::kLargestCode > 63)>> {};
#if defined(HAS_PAIR_KERNELS)
template <> struct ByteKernels<Q4_K> : PairKernels<Q4_K> {};
template <> struct ByteKernels<Q6_K> : PairKernels<Q6_K> {};
#endif

// As with other weights, bfloat16 asks for speed and the other dtypes for float32 arithmetic.
#define GGUF_TYPE(Type)                                                                                             \
  block_format<ByteKernels<Type>>(#Type, Dtype::bfloat16), block_format<FloatKernels<Type>>(#Type, Dtype::float16), \
      block_format<FloatKernels<Type>>(#Type, Dtype::float32)

constexpr Format kFormats[] = {
    format<FloatPanels<Bfloat16>>("float", Dtype::bfloat16),
    format<FloatPanels<Float16>>("float", Dtype::float16),
    format<FloatPanels<float>>("float", Dtype::float32),
    format<Int8Panels<Bfloat16>>("int8", Dtype::bfloat16),
    format<Int8Panels<Float16>>("int8", Dtype::float16),
    format<Int8Panels<float>>("int8", Dtype::float32),
    GGUF_TYPE(Q4_0),
    GGUF_TYPE(Q4_1),
    GGUF_TYPE(Q5_0),
    GGUF_TYPE(Q5_1),
    GGUF_TYPE(Q8_0),
    GGUF_TYPE(Q2_K),
    GGUF_TYPE(Q3_K),
    GGUF_TYPE(Q4_K),
    GGUF_TYPE(Q5_K),
    GGUF_TYPE(Q6_K),
    GGUF_TYPE(IQ4_NL),
    GGUF_TYPE(IQ4_XS),
    GGUF_TYPE(MXFP4),
    {},
};

}  // namespace
}  // namespace trunkline
