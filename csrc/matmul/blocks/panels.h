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
  static constexpr int kRunGroups = Type::kRunWeights / Type::kGroupWeights;
  static constexpr int kAhead = ceil_div(768, kStreamBytes);  // blocks, when prefetching

  char* streams[kStreams];
  char* rest;
  int column = 0;  // the first that is read or written

  INLINE Block operator+(size_t blocks) const {
    Block later = *this;
    UNROLL for (char*& stream : later.streams) stream += blocks * kStreamBytes;
    later.rest += blocks * kRestBytes;
    return later;
  }
  INLINE Block from(int first_column) const {
    Block moved = *this;
    moved.column = first_column;
    return moved;
  }

  INLINE void skip_run() {
    static_assert(Type::kRunBytes % (4 * kStreams) == 0);
    UNROLL for (char*& stream : streams) stream += Type::kRunBytes / kStreams * kPanelWidth;
  }

  // Hides the addresses' history from the compiler, which would keep words and addresses for later, and spill them.
  INLINE void forget() {
    UNROLL for (char*& stream : streams) asm volatile("" : "+r"(stream));
  }

  // Fields, by their positions in the file's block.
  INLINE Bits word(int position) const { return read<Bits>(word_address((position - Type::kFirstWord) / 4)); }
  INLINE Bits odd_byte() const { return Bits(load_bytes(reinterpret_cast<const int8_t*>(odd_address()))) & 0xff; }
  INLINE Floats half(int position) const {
    if (kOddBytes && position == kOddAt) return load(reinterpret_cast<const Float16*>(odd_address()));
    const Halves halves = __builtin_convertvector(word(position) >> position % 4 * 8, Halves);
    return load(reinterpret_cast<const Float16*>(&halves));
  }

  INLINE void write_column(const char* stored) const {
    uint32_t words[kWords];
    memcpy(words, stored + Type::kFirstWord, sizeof words);
    Type::repack(words);
    _Pragma("GCC unroll 64") for (int index = 0; index < kWords; ++index) write(word_address(index), words[index]);
    memcpy(odd_address(), stored + kOddAt, kOddBytes);
  }

  // Share `part` of `parts` of the next `blocks` blocks.
  INLINE void prefetch_share(int blocks, int part, int parts) const {
    for (int at = 64 * part; at < blocks * kStreamBytes; at += 64 * parts) {
      UNROLL for (char* stream : streams) __builtin_prefetch(stream + at, 0, 2);
    }
    for (int at = 64 * part; at < blocks * kRestBytes; at += 64 * parts) __builtin_prefetch(rest + at, 0, 2);
  }

  // What lies kAhead blocks past this one's rest, and past the share of this run that its `group` stands for.
  INLINE void prefetch_rest() const {
    UNROLL for (int at = 0; at < kRestBytes; at += 64) __builtin_prefetch(rest + kAhead * kRestBytes + at);
  }
  INLINE void prefetch_run(int group) const {
    UNROLL for (int at = 64 * group; at < kStreamBytes * kRunGroups / Type::kGroups; at += 64 * kRunGroups) {
      UNROLL for (char* stream : streams) __builtin_prefetch(stream + kAhead * kStreamBytes + at);
    }
  }

 private:
  INLINE char* word_address(int index) const {
    if (index >= kDealtWords) return rest + ((index - kDealtWords) * kPanelWidth + column) * 4;
    return streams[index % kStreams] + (index / kStreams * kPanelWidth + column) * 4;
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
    Block<Type> first{{}, matrix.memory + kStreams * gap};
    UNROLL for (int stream = 0; stream < kStreams; ++stream) first.streams[stream] = matrix.memory + stream * gap;
    return first + size_t(panel) * blocks;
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

// One group of a panel's weights with a byte for each code, which is alike for all types.
template <int Weights> struct UnpackedGroup {
  Bits units[Weights / 4][2];
  Floats scales[2], offsets[2];

  INLINE Floats weights(int unit, int byte, int v) const {
    return fma(to_floats(byte_of(units[unit][v], byte)), scales[v], offsets[v]);
  }
};

template <class Type> INLINE void unpack_scales(Block<Type> block, UnpackedGroup<Type::kGroupWeights>* groups) {
  UNROLL for (int v = 0; v < 2; ++v) {
    // All are read before any is written, or each would convert the block's own scale again.
    Floats scales[Type::kGroups], offsets[Type::kGroups];
    UNROLL for (int group = 0; group < Type::kGroups; ++group) {
      scales[group] = Type::scale(block.from(v * kLanes), group);
      offsets[group] = Type::offset(block.from(v * kLanes), group);
    }
    UNROLL for (int group = 0; group < Type::kGroups; ++group) {
      groups[group].scales[v] = scales[group];
      groups[group].offsets[v] = offsets[group];
    }
  }
}

enum class Prefetch { no, yes };

// Unpacks a block's scales and offsets into `groups`, and then calls `body(group, codes)` for each group in turn.
// `codes(unit, v)` reads four of that group's codes for a vector of columns.
template <Prefetch Prefetches, class Type, class Body>
INLINE void for_each_group(Block<Type> block, UnpackedGroup<Type::kGroupWeights>* groups, Body body) {
  if (Prefetches == Prefetch::yes) block.prefetch_rest();
  unpack_scales(block, groups);
  NO_UNROLL for (int first = 0; first < Type::kGroups; first += block.kRunGroups, block.skip_run()) {
    UNROLL for (int group = 0; group < block.kRunGroups; ++group) {
      block.forget();
      if (Prefetches == Prefetch::yes) block.prefetch_run(group);
      body(first + group, [&](int unit, int v) INLINED {
        return Type::codes(block.from(v * kLanes), group * Type::kGroupWeights + 4 * unit);
      });
    }
  }
}

template <class Type>
NOINLINE void unpack_groups(Block<Type> block, int blocks, UnpackedGroup<Type::kGroupWeights>* groups) {
  NO_UNROLL for (; blocks > 0; --blocks, block = block + 1, groups += Type::kGroups) {
    for_each_group<Prefetch::no>(block, groups, [=](int group, auto codes) INLINED {
      UNROLL for (int unit = 0; unit < Type::kGroupWeights / 4; ++unit) {
        UNROLL for (int v = 0; v < 2; ++v) groups[group].units[unit][v] = codes(unit, v);
      }
    });
  }
}

// One of the matrix's rows, as floats.
template <class Type> void read_row(const BlockPanels<Type>& panels, int index, float* row) {
  constexpr int kGroupWeights = Type::kGroupWeights;
  const int v = index % kPanelWidth / kLanes, lane = index % kLanes;
  for (int block = 0; block < panels.blocks; ++block) {
    UnpackedGroup<kGroupWeights> groups[Type::kGroups];
    unpack_groups(panels[index / kPanelWidth] + block, 1, groups);
    NO_UNROLL for (int weight = 0; weight < Type::kWeights; ++weight) {
      const unsigned at = Type::place(weight);
      const uint8_t code = groups[at / kGroupWeights].units[at % kGroupWeights / 4][v][lane] >> at % 4 * 8;
      *row++ = code * groups[weight / kGroupWeights].scales[v][lane] + groups[weight / kGroupWeights].offsets[v][lane];
    }
  }
}

}  // namespace
}  // namespace trunkline
