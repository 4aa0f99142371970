// The kernels that suit every GGUF type: each group's sum is scaled in float32, in one of the arithmetics of dot.h.
#pragma once

#include "matmul/blocks/dot.h"

namespace trunkline {
namespace {

// Apart from the class below, so that types whose groups are alike share one copy.
template <class Dot, int Rows, class Group>
NOINLINE void multiply_groups(const typename Dot::Inputs* x, const Group* groups, int count, Floats (*totals)[2]) {
  NO_UNROLL for (const Group* const end = groups + count; groups < end; ++groups, x += Rows) {
    Dot::template add<Rows>(x, *groups, [=](int unit, int v) { return groups->units[unit][v]; }, totals);
  }
}

template <class T, class Dot> struct GroupKernels {
  using Type = T;
  using Inputs = typename Dot::Inputs;
  using Unpacked = UnpackedGroup<Type::kGroupWeights>;
  static constexpr int kParts = Type::kGroups, kRows = Dot::kRows;
  // With long runs, more rows would outgrow the core's cache of decoded instructions.
  static constexpr int kStoredRows = !Dot::kReadsStored ? 0 : Type::kRunWeights <= 64 ? 4 : 2;

  static float encode(const float* row, int count, Inputs* groups, int stride) {
    return Dot::encode(row, count, Type::kLargestCode, groups, stride);
  }

  static INLINE void unpack(Block<Type> block, int blocks, Unpacked* groups) { unpack_groups(block, blocks, groups); }

  template <int Rows>
  static INLINE void multiply_unpacked(const Inputs* x, const Unpacked* groups, int blocks, Floats (*totals)[2]) {
    multiply_groups<Dot, Rows>(x, groups, blocks * kParts, totals);
  }

  template <int Rows>
  static NOINLINE void multiply_stored(const Inputs* x, Block<Type> block, int blocks, Floats (*__restrict totals)[2]) {
    Unpacked groups[kParts];  // for their scales and offsets alone
    NO_UNROLL for (; blocks > 0; --blocks, block = block + 1) {
      for_each_group<Prefetch::yes>(block, groups, [&](int group, auto codes) INLINED {
        Dot::template add<Rows>(x, groups[group], codes, totals);
        x += Rows;
      });
    }
  }
};

}  // namespace
}  // namespace trunkline
