// GGUF's quantized types. A row is a run of blocks, a block is one or more groups, and a weight is
//     code * scale + offset
// with an unsigned code of its own and the scale and offset of its group.
//
// Each type reads a block through `b`, by the byte positions that it has in the file, and gets a vector with that
// field of as many columns. `codes(b, at)` gives the codes of weights `at` to `at + 3` of a run, a byte each.
#pragma once

#include "simd.h"

namespace trunkline {
namespace {

// Each byte's `count` bits from bit `from`, moved to bit `to`.
template <class Words> INLINE Words bit_field(Words bytes, int from, int count, int to = 0) {
  return (from >= to ? bytes >> (from - to) : bytes << (to - from)) & (((1u << count) - 1) << to) * 0x01010101u;
}

INLINE Floats to_floats(Bits integers) { return __builtin_convertvector(Ints(integers), Floats); }
INLINE Bits byte_of(Bits words, int index) { return index == 3 ? words >> 24 : words >> 8 * index & 0xff; }

// Replaces each byte, which is under 16, by that entry of the table.
INLINE Bits look_up(const uint8_t (&table)[16], Bits bytes) {
#if defined(__AVX512F__)
  return Bits(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(table)), __m512i(bytes)));
#elif defined(__AVX2__)
  return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(bytes)));
#else
  typedef uint8_t Bytes __attribute__((vector_size(16)));
  Bytes found = Bytes(bytes);
  for (int at = 0; at < 16; ++at) found[at] = table[found[at]];
  return Bits(found);
#endif
}

template <int Weights, int Bytes, int GroupWeights, int LargestCode> struct BlockType {
  static constexpr int kWeights = Weights, kBytes = Bytes, kGroupWeights = GroupWeights, kLargestCode = LargestCode;
  static constexpr int kGroups = Weights / GroupWeights;
  static constexpr int kFirstWord = Bytes % 4;  // the bytes that make no whole word come first, unless this is 0
  // If a block's codes come in runs that are laid out alike, the kernels loop over those, and so stay small.
  static constexpr int kRunWeights = Weights, kRunBytes = 0;
  static INLINE void repack(uint32_t*) {}  // may rearrange a block's words, when it is packed
  static INLINE int place(int weight) { return weight; }  // of its code, among a packed block's
};

// A type whose offset is minus `Zero` times its scale.
#define CENTERED_AT(Zero) \
  template <class B> static INLINE Floats offset(B b, int group) { return scale(b, group) * -float(Zero); }

// Sixteen bytes from `start` hold 32 codes: the first half in their low bits.
template <class B> INLINE Bits nibbles(B b, int start, int at) {
  return bit_field(b.word(start + at % 16), at % 32 / 16 * 4, 4);
}

struct Q4_0 : BlockType<32, 18, 32, 15> {
  template <class B> static INLINE Bits codes(B b, int at) { return nibbles(b, 2, at); }
  template <class B> static INLINE Floats scale(B b, int) { return b.half(0); }
  CENTERED_AT(8)
};

struct Q4_1 : BlockType<32, 20, 32, 15> {
  template <class B> static INLINE Bits codes(B b, int at) { return nibbles(b, 4, at); }
  template <class B> static INLINE Floats scale(B b, int) { return b.half(0); }
  template <class B> static INLINE Floats offset(B b, int) { return b.half(2); }
};

// The word at HighBits has each code's fifth bit. Packing moves that to the byte in which the code will lie.
template <int HighBits> struct FiveBits : BlockType<32, HighBits + 20, 32, 31> {
  static INLINE void repack(uint32_t* words) {
    uint32_t &word = words[HighBits / 4], bytes = 0;
    UNROLL for (int byte = 0; byte < 4; ++byte) {
      uint32_t bits = word >> byte & 0x11111111;  // every fourth, which the next lines draw together
      bits = (bits | bits >> 3) & 0x03030303;
      bytes |= bits * 0x01041040 >> 24 << 8 * byte;
    }
    word = bytes;
  }
  template <class B> static INLINE Bits codes(B b, int at) {
    return nibbles(b, HighBits + 4, at) | bit_field(b.word(HighBits), at / 4, 1, 4);
  }
  template <class B> static INLINE Floats scale(B b, int) { return b.half(0); }
};

struct Q5_0 : FiveBits<2> {
  CENTERED_AT(16)
};

struct Q5_1 : FiveBits<4> {
  template <class B> static INLINE Floats offset(B b, int) { return b.half(2); }
};

struct Q8_0 : BlockType<32, 34, 32, 255> {
  static INLINE void repack(uint32_t* words) {
    for (int word = 0; word < 8; ++word) words[word] ^= 0x80808080;  // from signed bytes
  }
  template <class B> static INLINE Bits codes(B b, int at) { return b.word(2 + at); }
  template <class B> static INLINE Floats scale(B b, int) { return b.half(0); }
  CENTERED_AT(128)
};

// Each 32 bytes from `start` hold 128 fields of two bits.
template <class B> INLINE Bits bit_pairs(B b, int start, int at) {
  return bit_field(b.word(start + at / 128 * 32 + at % 32), at % 128 / 32 * 2, 2);
}

struct Q2_K : BlockType<256, 84, 16, 3> {
  template <class B> static INLINE Bits codes(B b, int at) { return bit_pairs(b, 16, at); }
  template <class B> static INLINE Floats scale(B b, int group) { return b.half(80) * factor(b, group, 0); }
  template <class B> static INLINE Floats offset(B b, int group) { return -b.half(82) * factor(b, group, 4); }
  template <class B> static INLINE Floats factor(B b, int group, int bit) {
    return to_floats(b.word(group / 4 * 4) >> (group % 4 * 8 + bit) & 15);
  }
};

struct Q3_K : BlockType<256, 110, 16, 7> {
  static constexpr int kFirstWord = 0;
  template <class B> static INLINE Bits codes(B b, int at) {
    return bit_pairs(b, 32, at) | bit_field(b.word(at % 32), at / 32, 1, 2);
  }
  template <class B> static INLINE Floats scale(B b, int group) {
    const Bits low = bit_field(b.word(96 + group % 8 / 4 * 4), group / 8 * 4, 4);
    const Bits high = bit_field(b.word(104), group / 4 * 2, 2, 4);
    return b.half(108) * to_floats(byte_of(low | high, group % 4) - 32);
  }
  CENTERED_AT(4)
};

// Twelve bytes hold a six-bit factor of each group's scale, and another of its offset.
template <int Bytes, int LargestCode> struct SixBitFactors : BlockType<256, Bytes, 32, LargestCode> {
  static constexpr int kZero = 0, kLargestFactor = 63;
  template <class B> static INLINE Floats block_scale(B b) { return b.half(0); }
  template <class B> static INLINE Floats scale(B b, int group) {
    return block_scale(b) * to_floats(byte_of(factors(b, group), group % 4));
  }
  template <class B> static INLINE Floats offset(B b, int group) {
    return -b.half(2) * to_floats(byte_of(factors(b, group, 1), group % 4));
  }
  // Of the four groups that include this one, a byte each.
  template <class B> static INLINE Bits factors(B b, int group, int of_offsets = 0) {
    const Bits first = b.word(4 + 4 * of_offsets);
    return group < 4 ? bit_field(first, 0, 6) : bit_field(b.word(12), 4 * of_offsets, 4) | bit_field(first, 6, 2, 4);
  }
  template <class B> static INLINE Bits low_bits(B b, int at) {
    return bit_field(b.word(Bytes - 128 + at / 64 * 32 + at % 32), at % 64 / 32 * 4, 4);
  }
};

struct Q4_K : SixBitFactors<144, 15> {
  static constexpr int kRunWeights = 64, kRunBytes = 32;
  template <class B> static INLINE Bits codes(B b, int at) { return low_bits(b, at); }

  // Between a block's words and its codes in order, a byte each.
  static INLINE void read_codes(const uint32_t* words, uint32_t* codes) {
    UNROLL for (int group = 0; group < 8; ++group) {
      for (int at = 0; at < 8; ++at) codes[8 * group + at] = bit_field(words[4 + group / 2 * 8 + at], group % 2 * 4, 4);
    }
  }
  static INLINE void write_codes(const uint32_t* codes, uint32_t* words) {
    UNROLL for (int run = 0; run < 4; ++run, codes += 16) {
      for (int at = 0; at < 8; ++at) words[4 + 8 * run + at] = codes[at] | codes[8 + at] << 4;
    }
  }
};

struct Q5_K : SixBitFactors<176, 31> {
  template <class B> static INLINE Bits codes(B b, int at) {
    return low_bits(b, at) | bit_field(b.word(16 + at % 32), at / 32, 1, 4);
  }
};

// The file splits each code into four bits and two. Packed, 48 bytes hold 48 whole codes, and 16 more in their
// top bits, which takes a third fewer instructions to read.
struct Q6_K : BlockType<256, 210, 16, 63> {
  static constexpr int kFirstWord = 0, kRunWeights = 64, kRunBytes = 48, kZero = 32, kLargestFactor = 128;
  static INLINE void repack(uint32_t* words) {
    uint32_t codes[64];
    read_codes(words, codes);
    write_codes(codes, words);
  }
  static INLINE void read_codes(const uint32_t* words, uint32_t* codes) {
    UNROLL for (int first = 0; first < 256; first += 32) {
      const uint32_t* const low = words + (first / 128 * 64 + first % 64) / 4;
      const uint32_t* const high = words + 32 + first / 128 * 8;
      for (int at = 0; at < 8; ++at) {
        codes[first / 4 + at] =
            bit_field(low[at], first % 128 / 64 * 4, 4) | bit_field(high[at], first % 128 / 32 * 2, 2, 4);
      }
    }
  }
  static INLINE void write_codes(const uint32_t* codes, uint32_t* words) {
    UNROLL for (int third = 0; third < 12; ++third) {
      const uint32_t* const run = codes + third / 3 * 16;
      for (int at = 0; at < 4; ++at) {
        words[4 * third + at] = run[third % 3 * 4 + at] | bit_field(run[12 + at], third % 3 * 2, 2, 6);
      }
    }
  }
  template <class B> static INLINE Bits codes(B b, int at) {
    if (at < 48) return bit_field(b.word(at), 0, 6);
    return bit_field(b.word(at - 48), 6, 2) | bit_field(b.word(at - 32), 6, 2, 2) | bit_field(b.word(at - 16), 6, 2, 4);
  }
  template <class B> static INLINE Floats block_scale(B b) { return b.half(208); }
  template <class B> static INLINE Bits factors(B b, int group) { return b.word(192 + group / 4 * 4); }
  template <class B> static INLINE Floats scale(B b, int group) {
    const Ints signed_byte = Ints(factors(b, group) << (24 - group % 4 * 8)) >> 24;
    return block_scale(b) * to_floats(Bits(signed_byte));
  }
  CENTERED_AT(kZero)
};

// IQ4's sixteen values, plus 127.
constexpr uint8_t kIq4Codes[16] = {0, 23, 44, 62, 78, 92, 105, 117, 128, 140, 152, 165, 180, 196, 216, 240};

struct IQ4_NL : BlockType<32, 18, 32, 240> {
  template <class B> static INLINE Bits codes(B b, int at) { return look_up(kIq4Codes, nibbles(b, 2, at)); }
  template <class B> static INLINE Floats scale(B b, int) { return b.half(0); }
  CENTERED_AT(127)
};

struct IQ4_XS : BlockType<256, 136, 32, 240> {
  template <class B> static INLINE Bits codes(B b, int at) {
    return look_up(kIq4Codes, nibbles(b, 8 + at / 32 * 16, at));
  }
  template <class B> static INLINE Floats scale(B b, int group) {
    const Bits low = b.word(4) >> 4 * group & 15, high = b.word(0) >> (12 + 2 * group) & 0x30;
    return b.half(0) * to_floats((low | high) - 32);
  }
  CENTERED_AT(127)
};

// Twice the values of a 4-bit float, plus 12.
constexpr uint8_t kFp4Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct MXFP4 : BlockType<32, 17, 32, 24> {
  template <class B> static INLINE Bits codes(B b, int at) { return look_up(kFp4Codes, nibbles(b, 1, at)); }
  template <class B> static INLINE Floats scale(B b, int) { return Floats(b.odd_byte() << 23) * 0.5f; }  // an exponent
  CENTERED_AT(12)
};

#undef CENTERED_AT

}  // namespace
}  // namespace trunkline
