// The softmax's weights in 16-bit fixed point, which does twice as many in an instruction as float32 would.
#pragma once

#include "simd.h"

namespace trunkline {
namespace {

typedef uint16_t Words __attribute__((vector_size(4 * kLanes)));

// `narrowed` saturates, and takes four lanes of each vector in turn. `high_product` is a product over 2^16, and
// `rounded_product` one over 2^15. `shifted_half` is 0x4000 >> bits, for up to 15 bits.
#if defined(__AVX512F__)
INLINE Words narrowed(Bits a, Bits b) { return Words(_mm512_packus_epi32(__m512i(a), __m512i(b))); }
INLINE Words high_product(Words a, Words b) { return Words(_mm512_mulhi_epu16(__m512i(a), __m512i(b))); }
INLINE Words rounded_product(Words a, Words b) { return Words(_mm512_mulhrs_epi16(__m512i(a), __m512i(b))); }
INLINE Words shifted_half(Words bits) { return (Words{} + 0x4000) >> bits; }
#else
INLINE Words narrowed(Bits a, Bits b) { return Words(_mm256_packus_epi32(__m256i(a), __m256i(b))); }
INLINE Words high_product(Words a, Words b) { return Words(_mm256_mulhi_epu16(__m256i(a), __m256i(b))); }
INLINE Words rounded_product(Words a, Words b) { return Words(_mm256_mulhrs_epi16(__m256i(a), __m256i(b))); }

// AVX2 has no such shift, so both bytes are looked up. The high one is 8 entries on, and zero past the table's end.
INLINE Words shifted_half(Words bits) {
  const auto shuffle = [](__m256i bytes, __m256i places) { return _mm256_shuffle_epi8(bytes, places); };
  const __m128i low_bytes = _mm_setr_epi8(0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 12, 12, 14, 14);
  const __m128i table = _mm_setr_epi8(0, 0, 0, 0, 0, 0, 0, -128, 64, 32, 16, 8, 4, 2, 1, 0);
  const Words in_both_bytes = Words(shuffle(__m256i(bits), _mm256_broadcastsi128_si256(low_bytes)));
  return Words(shuffle(_mm256_broadcastsi128_si256(table), __m256i(in_both_bytes + 0x7800)));
}
#endif

// A shortfall is how far a score lies below the best one.
constexpr int kShortfallFractionBits = 12;
constexpr float kFullWeight = 16384;

// Makes each kFullWeight / 2^shortfall, to within one part in 4,000 before it is rounded.
// Each stage is done for all of the vectors, since one vector's stages wait for each other.
template <int Count> INLINE void shortfalls_to_weights(Words (&x)[Count]) {
  constexpr uint16_t kCoefficients[] = {32766, 22643, 7539, 1278};  // of 2^(15 - fraction), with alternating signs
  Words fractions[Count], powers[Count];
  UNROLL for (int v = 0; v < Count; ++v) {
    pin(fractions[v] = x[v] << (16 - kShortfallFractionBits));
    powers[v] = Words{} + kCoefficients[3];
  }
  UNROLL for (int degree = 2; degree >= 0; --degree) {
    UNROLL for (int v = 0; v < Count; ++v) pin(powers[v] = high_product(fractions[v], powers[v]));
    UNROLL for (int v = 0; v < Count; ++v) pin(powers[v] = kCoefficients[degree] - powers[v]);
  }
  UNROLL for (int v = 0; v < Count; ++v) {
    pin(x[v] = rounded_product(powers[v], shifted_half(x[v] >> kShortfallFractionBits)));
  }
}

}  // namespace
}  // namespace trunkline
