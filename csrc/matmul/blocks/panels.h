// How a GGUF weight lies in memory: its own blocks, with the same word of a panel's columns side by side.
//
// So a weight takes the room that it takes in its file, and one load serves a vector of outputs. A block's words
// are dealt to kStreams streams. What does not deal evenly goes to one more, the rest.
#pragma once

#include "matmul/blocks/types.h"
#include "matmul/columns.h"

namespace trunkline {
namespace {

// One block of each of a panel's columns.
template <class Type> struct Block {
  static constexpr int kWords = Type::kBytes / 4, kDealtWords = kWords / kStreams * kStreams;
  static constexpr int kOddBytes = Type::kBytes % 4, kOddAt = Type::kFirstWord ? 0 : 4 * kWords;
  static constexpr int kStreamBytes = kDealtWords / kStreams * 4 * kPanelWidth;
  static constexpr int kRestBytes = (Type::kBytes - 4 * kDealtWords) * kPanelWidth;

  char* streams;
  size_t gap;
  char* rest;
  int column = 0;  // the first that is read or written

  INLINE Block operator+(size_t blocks) const {
    return {streams + blocks * kStreamBytes, gap, rest + blocks * kRestBytes};
  }
  INLINE Block from(int first_column) const { return {streams, gap, rest, first_column}; }

  // Fields, by their positions in the file's block.
  INLINE Bits word(int position) const { return read<Bits>(word_address((position - Type::kFirstWord) / 4)); }
  INLINE Bits odd_byte() const { return Bits(load_bytes(reinterpret_cast<const int8_t*>(odd_address()))) & 0xff; }
  INLINE Floats half(int position) const {
    if (kOddBytes && position == kOddAt) return load(reinterpret_cast<const Float16*>(odd_address()));
    const Halves halves = __builtin_convertvector(word(position) >> position % 4 * 8, Halves);
    return load(reinterpret_cast<const Float16*>(&halves));
  }

  INLINE void write_column(const char* stored) const {
    NO_UNROLL for (int first = 0; first < kWords; first += kStreams) {
      UNROLL for (int index = first; index < first + kStreams; ++index) {
        const int position = Type::kFirstWord + 4 * index;
        if (index < kWords) write(word_address(index), Type::repack(read<uint32_t>(stored + position), position));
      }
    }
    memcpy(odd_address(), stored + kOddAt, kOddBytes);
  }

  // Share `part` of `parts` of the bytes from here to `blocks` blocks on.
  INLINE void prefetch(int blocks, int part = 0, int parts = 1) const {
    const int lines = ceil_div(blocks * kStreamBytes, 64), rest_lines = ceil_div(blocks * kRestBytes, 64);
    for (int line = part; line < lines; line += parts) {
      UNROLL for (int stream = 0; stream < kStreams; ++stream) __builtin_prefetch(streams + stream * gap + 64 * line, 0, 2);
    }
    for (int line = part; line < rest_lines; line += parts) __builtin_prefetch(rest + 64 * line, 0, 2);
  }

 private:
  INLINE char* word_address(int index) const {
    if (index >= kDealtWords) return rest + ((index - kDealtWords) * kPanelWidth + column) * 4;
    return streams + index % kStreams * gap + (index / kStreams * kPanelWidth + column) * 4;
  }
  INLINE char* odd_address() const { return rest + (kWords - kDealtWords) * kPanelWidth * 4 + column * kOddBytes; }
};

template <class Type> struct BlockPanels : Columns {
  const int blocks = matrix.inputs / Type::kWeights;  // in a row
  // An odd number of cache lines, so that the streams do not share cache sets.
  const size_t gap = (size_t(count) * blocks * Block<Type>::kStreamBytes / 128 * 2 + 3) * 64;

  size_t bytes() const { return kStreams * gap + size_t(count) * blocks * Block<Type>::kRestBytes; }
  FirstRead first_read() const { return {{matrix.memory, gap, kStreams}, nullptr, 0}; }

  // Its first block. The next panel's follows its last.
  Block<Type> operator[](int panel) const {
    return Block<Type>{matrix.memory, gap, matrix.memory + kStreams * gap} + size_t(panel) * blocks;
  }

  // Passes over rows that are null, so that a large weight can be packed a piece at a time.
  void pack(const void* const* rows) const {
    for_each_column([&](int panel, int column, int row) {
      const char* const stored = static_cast<const char*>(rows[row]);
      const Block<Type> first = (*this)[panel];
      for (int block = 0, end = stored ? blocks : 0; block < end; ++block) {
        (first + block).from(column).write_column(stored + block * Type::kBytes);
      }
    });
  }
};

// One group of a panel's weights, as the kernels multiply it: stored, and unpacked as it is read.
template <class Type> struct StoredGroup {
  Block<Type> block;
  int group;

  INLINE Bits codes(int unit, int v) const {
    return Type::codes(block.from(v * kLanes), group * Type::kGroupWeights + 4 * unit);
  }
  INLINE Floats scale(int v) const { return Type::scale(block.from(v * kLanes), group); }
  INLINE Floats offset(int v) const { return Type::offset(block.from(v * kLanes), group); }
};

// The same unpacked beforehand, which is alike for all types.
template <int Weights> struct UnpackedGroup {
  Bits units[Weights / 4][2];
  Floats scales[2], offsets[2];

  INLINE Bits codes(int unit, int v) const { return units[unit][v]; }
  INLINE Floats scale(int v) const { return scales[v]; }
  INLINE Floats offset(int v) const { return offsets[v]; }
  INLINE Floats weights(int unit, int byte, int v) const {
    return to_floats(byte_of(units[unit][v], byte)) * scales[v] + offsets[v];
  }
};

template <class Type> NOINLINE void unpack(Block<Type> block, int blocks, UnpackedGroup<Type::kGroupWeights>* __restrict to) {
  NO_UNROLL for (; blocks > 0; --blocks, block = block + 1) {
    UNROLL for (int group = 0; group < Type::kGroups; ++group, ++to) {
      const StoredGroup<Type> stored{block, group};
      UNROLL for (int unit = 0; unit < Type::kGroupWeights / 4; ++unit) {
        UNROLL for (int v = 0; v < 2; ++v) to->units[unit][v] = stored.codes(unit, v);
      }
      UNROLL for (int v = 0; v < 2; ++v) to->scales[v] = stored.scale(v), to->offsets[v] = stored.offset(v);
    }
  }
}

// One of the matrix's rows, as floats.
template <class Type> void read_row(const BlockPanels<Type>& panels, int index, float* row) {
  const int column = index % kPanelWidth;
  for (int block = 0; block < panels.blocks; ++block) {
    UnpackedGroup<Type::kGroupWeights> groups[Type::kGroups];
    unpack(panels[index / kPanelWidth] + block, 1, groups);
    for (const auto& group : groups) {
      NO_UNROLL for (int unit = 0; unit < Type::kGroupWeights / 4; ++unit) {
        UNROLL for (int byte = 0; byte < 4; ++byte) *row++ = group.weights(unit, byte, column / kLanes)[column % kLanes];
      }
    }
  }
}

}  // namespace
}  // namespace trunkline
