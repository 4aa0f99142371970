// One step of a whole AVX2 tile: four rows times two vectors of columns, for two units along the sum.
//
// It is Int16Dot::add_products for each row, with the 44 instructions interleaved. Their order came from a search
// that timed random changes to it on Zen 3, where it does 3.7 vector operations a cycle. Row by row, they do 3.5.
#pragma once

#include "simd.h"

namespace trunkline {
namespace {

// Row r's units are at `rows[r * kLanes]`. `first` and `second` are each unit's two vectors of columns.
INLINE void add_winograd_step(Ints (&sums)[4][2], const uint32_t* rows, const Bits* first, const Bits* second) {
  // The operands are a[row][unit], b[vector][unit] and s[row][vector].
  asm(R"(
      vbroadcastss %[a00], %%ymm8;          vmovdqu %[b11], %%ymm9;               vmovdqu %[b00], %%ymm10;
      vbroadcastss %[a01], %%ymm11;         vpaddw %%ymm10, %%ymm11, %%ymm12;     vmovdqu %[b10], %%ymm13;
      vmovdqu %[b01], %%ymm14;              vpaddw %%ymm9, %%ymm8, %%ymm15;       vpaddw %%ymm13, %%ymm11, %%ymm11;
      vpaddw %%ymm14, %%ymm8, %%ymm8;       vpmaddwd %%ymm15, %%ymm11, %%ymm11;   vpaddd %%ymm11, %[s01], %[s01];
      vpmaddwd %%ymm8, %%ymm12, %%ymm12;    vbroadcastss %[a10], %%ymm8;          vbroadcastss %[a11], %%ymm11;
      vpaddw %%ymm10, %%ymm11, %%ymm15;     vpaddw %%ymm13, %%ymm11, %%ymm11;     vpaddd %%ymm12, %[s00], %[s00];
      vpaddw %%ymm14, %%ymm8, %%ymm12;      vpaddw %%ymm9, %%ymm8, %%ymm8;        vpmaddwd %%ymm8, %%ymm11, %%ymm11;
      vpaddd %%ymm11, %[s11], %[s11];       vbroadcastss %[a20], %%ymm11;         vpaddw %%ymm14, %%ymm11, %%ymm8;
      vpmaddwd %%ymm12, %%ymm15, %%ymm15;   vpaddw %%ymm9, %%ymm11, %%ymm11;      vbroadcastss %[a21], %%ymm12;
      vpaddd %%ymm15, %[s10], %[s10];       vpaddw %%ymm10, %%ymm12, %%ymm15;     vpaddw %%ymm13, %%ymm12, %%ymm12;
      vpmaddwd %%ymm11, %%ymm12, %%ymm12;   vbroadcastss %[a30], %%ymm11;         vpaddw %%ymm14, %%ymm11, %%ymm14;
      vpaddd %%ymm12, %[s21], %[s21];       vbroadcastss %[a31], %%ymm12;         vpaddw %%ymm9, %%ymm11, %%ymm11;
      vpmaddwd %%ymm8, %%ymm15, %%ymm15;    vpaddw %%ymm13, %%ymm12, %%ymm13;     vpmaddwd %%ymm11, %%ymm13, %%ymm13;
      vpaddw %%ymm10, %%ymm12, %%ymm12;     vpmaddwd %%ymm14, %%ymm12, %%ymm12;   vpaddd %%ymm15, %[s20], %[s20];
      vpaddd %%ymm13, %[s31], %[s31];       vpaddd %%ymm12, %[s30], %[s30];)"
      : [s00] "+x"(sums[0][0]), [s01] "+x"(sums[0][1]), [s10] "+x"(sums[1][0]), [s11] "+x"(sums[1][1]),
        [s20] "+x"(sums[2][0]), [s21] "+x"(sums[2][1]), [s30] "+x"(sums[3][0]), [s31] "+x"(sums[3][1])
      : [a00] "m"(rows[0]), [a01] "m"(rows[1]), [a10] "m"(rows[8]), [a11] "m"(rows[9]),
        [a20] "m"(rows[16]), [a21] "m"(rows[17]), [a30] "m"(rows[24]), [a31] "m"(rows[25]),
        [b00] "m"(first[0]), [b01] "m"(second[0]), [b10] "m"(first[1]), [b11] "m"(second[1])
      : "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}

}  // namespace
}  // namespace trunkline
