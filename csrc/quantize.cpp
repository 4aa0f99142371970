// Rounds float32 weights to GGUF's blocks.
//
// A group of 16 or 32 weights shares a grid of equal steps. Each of several grids assigns the weights to levels, least
// squares refits that grid to the assignment, and the best fit is kept.
//
// A vector's lanes hold different groups, and this file is compiled without fused multiply-adds, so the bytes do not
// depend on the processor. They decide what a model computes: a change to them needs a new ROUNDING_REVISION.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "quantize.h"
#include "simd.h"
#include "threads.h"

namespace trunkline {
namespace {

constexpr int kTile = 256;  // weights that are rounded together: one block of a K type, or eight small ones

// A weight stands for step * level + offset.
struct Grid {
  Floats step, offset;
};

struct Fit {
  Grid grid;
  Floats error;  // the sum of squares

  void keep_better(const Fit& other) {
    const Ints better = other.error < error;
    grid = {better ? other.grid.step : grid.step, better ? other.grid.offset : grid.offset};
    error = better ? other.error : error;
  }
};

INLINE Floats inverse(Floats x) { return x == 0 ? Floats{} : 1 / x; }

// NaN becomes `lowest`.
INLINE Floats nearest(Floats x, float lowest, float highest) {
  constexpr float kNoFraction = 0x1.8p23f;
#if defined(__SSE__)  // against a constant, the compiler would compare and blend
  x = __builtin_ia32_minps(__builtin_ia32_maxps(x, splat(lowest)), splat(highest));
#else
  x = min(max(x, splat(lowest)), splat(highest));
#endif
  return x + kNoFraction - kNoFraction;
}

// One group of `Size` weights in each lane, to be rounded to the levels from `Lowest` to `Highest`.
template <int Size, int Lowest, int Highest> class Groups {
 public:
  static constexpr int kWeights = Size * kLanes, kInTile = kTile / kWeights;
  static_assert(kInTile > 0, "this file is compiled for the baseline instruction set");

  void read(const float* weights) {
    sum_ = squares_ = least_ = most_ = Floats{};
    for (int at = 0; at < Size; ++at) {
      Floats x;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = weights[lane * Size + at];
      x_[at] = x, sum_ += x, squares_ += x * x, least_ = min(x, least_), most_ = max(x, most_);
    }
  }

  // Tries `count` grids, which put the largest weight at the level `first`, and then `stride` higher each time.
  Floats symmetric_step(float first, float stride, int count) const {
    const Floats largest = most_ > -least_ ? most_ : least_;
    Fit best = zeros();
    for (int each = 0; each < count; ++each) best.keep_better(refit_step(largest / (first + each * stride)));
    return best.grid.step;
  }

  // The offset is never positive.
  Grid offset_grid() const {
    // In steps: how far the least and the greatest weight lie beyond the ends of the grid.
    constexpr float kOverhangs[][2] = {{.1f, .1f}, {.55f, 0}, {0, .55f}, {.5f, .5f}, {-.3f, .2f}, {.2f, -.3f}};
    Fit best = zeros();
    for (const auto& [below, above] : kOverhangs) {
      const Floats step = (most_ - least_) / (Highest + below + above);
      best.keep_better(refit({step, least_ + below * step}));
    }
    best.keep_better(refit(best.grid));
    return best.grid;
  }

  Fit measure(Grid grid) const {
    const Floats scale = inverse(grid.step);
    Floats error{};
    for (const Floats x : x_) {
      const Floats miss = x - grid.offset - grid.step * level(x - grid.offset, scale);
      error += miss * miss;
    }
    return {grid, error};
  }

  // Counted from the lowest level.
  void write_levels(Grid grid, uint8_t* levels) const {
    const Floats scale = inverse(grid.step);
    for (int at = 0; at < Size; ++at) {
      const Ints found = __builtin_convertvector(level(x_[at] - grid.offset, scale), Ints) - Lowest;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) levels[lane * Size + at] = found[lane];
    }
  }

 private:
  static Floats level(Floats x, Floats scale) { return nearest(x * scale, Lowest, Highest); }

  // The fit to beat. Where a weight is not finite, or too large to square, nothing beats it and its step is NaN.
  Fit zeros() const {
    const Floats zero = squares_ * 0;
    return {{zero, Floats{}}, squares_ + zero};
  }

  Fit refit_step(Floats step) const {
    const Floats scale = inverse(step);
    Floats level_squares{}, products{};
    for (const Floats x : x_) {
      const Floats found = level(x, scale);
      level_squares += found * found, products += found * x;
    }
    step = products * inverse(level_squares);
    return {{step, Floats{}}, squares_ - step * products};
  }

  Fit refit(Grid grid) const {
    const Floats scale = inverse(grid.step);
    Floats levels{}, level_squares{}, products{};
    for (const Floats x : x_) {
      const Floats found = level(x - grid.offset, scale);
      levels += found, level_squares += found * found, products += found * x;
    }
    const Floats spread = float(Size) * level_squares - levels * levels;
    const Floats free_offset = (level_squares * sum_ - levels * products) / spread;
    const Floats offset = min(spread > 0 ? free_offset : sum_ / float(Size), Floats{});
    const Floats step = (products - offset * levels) * inverse(level_squares);
    return {{step, offset}, squares_ - step * products - offset * sum_};
  }

  Floats x_[Size];
  Floats sum_, squares_, least_, most_;  // the last two count zero in
};

// Writes a float16, and returns its value. It rounds away from zero, or a scale that is nearly too small for float16
// would clip its weights. One that is too large becomes infinite, which spoils the row's output and so
// cannot be missed.
float write_scale(float scale, uint8_t* to) {
  Float16 halves[kLanes];
  store(halves, splat(scale));
  if (magnitude(load(halves))[0] < __builtin_fabsf(scale)) halves[0] = Float16(uint16_t(halves[0]) + 1);
  write(to, halves[0]);
  return load(halves)[0];
}

// Of `count` vectors. It is NaN if any lane is.
float largest_magnitude(const Floats* values, int count) {
  float largest = 0;
  for (int at = 0; at < count * kLanes; ++at) {
    const float size = __builtin_fabsf(values[at / kLanes][at % kLanes]);
    if (size > largest || size != size) largest = size;
  }
  return largest;
}

// The low four bits of 2 * `bytes` levels: the first half in the low nibbles, and the second in the high ones.
void write_nibbles(const uint8_t* levels, int bytes, uint8_t* to) {
  for (int at = 0; at < bytes; ++at) to[at] = (levels[at] & 15) | levels[bytes + at] << 4;
}

// The types whose block is a float16 step and 32 levels.
template <class Type> void round_small_blocks(const float* weights, uint8_t* blocks) {
  typename Type::Groups groups;
  uint8_t levels[groups.kWeights];
  for (int part = 0; part < groups.kInTile; ++part, blocks += kLanes * Type::kBytes) {
    groups.read(weights + part * groups.kWeights);
    Floats step = Type::step(groups);
    for (int lane = 0; lane < kLanes; ++lane) step[lane] = write_scale(step[lane], blocks + lane * Type::kBytes);
    groups.write_levels({step, Floats{}}, levels);
    for (int lane = 0; lane < kLanes; ++lane) Type::write(levels + lane * 32, blocks + lane * Type::kBytes + 2);
  }
}

struct Q5_0 {
  static constexpr int kBytes = 22;
  using Groups = trunkline::Groups<32, -16, 15>;
  static Floats step(const Groups& groups) { return groups.symmetric_step(-17, .3f, 10); }
  static void write(const uint8_t* levels, uint8_t* to) {
    uint32_t high_bits = 0;
    for (int at = 0; at < 32; ++at) high_bits |= uint32_t(levels[at] >> 4) << at;
    trunkline::write(to, high_bits);
    write_nibbles(levels, 16, to + 4);
  }
};

struct Q8_0 {
  static constexpr int kBytes = 34;
  using Groups = trunkline::Groups<32, -127, 127>;
  static Floats step(const Groups& groups) { return groups.symmetric_step(-127, 1, 8); }
  static void write(const uint8_t* levels, uint8_t* to) {
    for (int at = 0; at < 32; ++at) to[at] = levels[at] - 127;
  }
};

// Q4_K and Q5_K: eight groups, whose steps and offsets are 6-bit multiples of two float16 units.
template <int LevelBits> void round_with_offsets(const float* weights, uint8_t* block) {
  constexpr int kHighest = (1 << LevelBits) - 1;
  using Part = Groups<32, 0, kHighest>;
  Part parts[Part::kInTile];
  Floats steps[Part::kInTile], offsets[Part::kInTile];
  for (int part = 0; part < Part::kInTile; ++part) {
    parts[part].read(weights + part * Part::kWeights);
    const Grid grid = parts[part].offset_grid();
    steps[part] = grid.step, offsets[part] = grid.offset;
  }
  const Floats step_unit = splat(write_scale(largest_magnitude(steps, Part::kInTile) / 63, block));
  const Floats offset_unit = -splat(write_scale(largest_magnitude(offsets, Part::kInTile) / 63, block + 2));

  uint8_t levels[kTile], scales[8], mins[8];
  for (int part = 0; part < Part::kInTile; ++part) {
    Fit best{{}, splat(__builtin_inff())};
    for (const float step_side : {-.5f, .5f}) {
      const Floats step = step_unit * nearest(steps[part] * inverse(step_unit) + step_side, 0, 63);
      const Floats centered = offsets[part] + (steps[part] - step) * (kHighest / 2.f);  // the grid's middle stays
      for (const float offset_side : {-.5f, .5f}) {
        const Floats offset = offset_unit * nearest(centered * inverse(offset_unit) + offset_side, 0, 63);
        best.keep_better(parts[part].measure({step, offset}));
      }
    }
    parts[part].write_levels(best.grid, levels + part * Part::kWeights);
    for (int lane = 0; lane < kLanes; ++lane) {
      scales[part * kLanes + lane] = nearest(best.grid.step * inverse(step_unit), 0, 63)[lane];
      mins[part * kLanes + lane] = nearest(best.grid.offset * inverse(offset_unit), 0, 63)[lane];
    }
  }
  for (int at = 0; at < 4; ++at) {
    block[4 + at] = scales[at] | scales[4 + at] >> 4 << 6;
    block[8 + at] = mins[at] | mins[4 + at] >> 4 << 6;
    block[12 + at] = (scales[4 + at] & 15) | mins[4 + at] << 4;
  }
  uint8_t* to = block + 16;
  if constexpr (LevelBits == 5) {
    memset(to, 0, 32);
    for (int group = 0; group < 8; ++group) {
      for (int at = 0; at < 32; ++at) to[at] |= levels[32 * group + at] >> 4 << group;
    }
    to += 32;
  }
  for (int pair = 0; pair < 4; ++pair) write_nibbles(levels + 64 * pair, 32, to + 32 * pair);
}

// Sixteen groups, whose steps are 8-bit multiples of a float16 unit. The search puts a group's largest weight at each
// level of the upper half in turn, so it finds the grid of weights that were quantized before.
void round_q6_k(const float* weights, uint8_t* block) {
  using Part = Groups<16, -32, 31>;
  Part parts[Part::kInTile];
  Floats steps[Part::kInTile];
  for (int part = 0; part < Part::kInTile; ++part) {
    parts[part].read(weights + part * Part::kWeights);
    steps[part] = parts[part].symmetric_step(-32, 1, 16);
  }
  const Floats unit = splat(write_scale(largest_magnitude(steps, Part::kInTile) / 127, block + 208));

  uint8_t levels[kTile];
  for (int part = 0; part < Part::kInTile; ++part) {
    const Floats scales = nearest(steps[part] * inverse(unit), -127, 127);
    parts[part].write_levels({scales * unit, Floats{}}, levels + part * Part::kWeights);
    for (int lane = 0; lane < kLanes; ++lane) block[192 + part * kLanes + lane] = int8_t(scales[lane]);
  }
  for (int half = 0; half < 2; ++half) {
    const uint8_t* const own = levels + 128 * half;
    write_nibbles(own, 64, block + 64 * half);
    for (int at = 0; at < 32; ++at) {
      block[128 + 32 * half + at] =
          own[at] >> 4 | own[32 + at] >> 4 << 2 | own[64 + at] >> 4 << 4 | own[96 + at] >> 4 << 6;
    }
  }
}

struct Quantizer {
  const char* format;
  size_t tile_bytes;
  void (*round_tile)(const float* weights, uint8_t* blocks);
};

constexpr Quantizer kQuantizers[] = {
    {"Q5_0", 8 * Q5_0::kBytes, round_small_blocks<Q5_0>},
    {"Q8_0", 8 * Q8_0::kBytes, round_small_blocks<Q8_0>},
    {"Q4_K", 144, round_with_offsets<4>},
    {"Q5_K", 176, round_with_offsets<5>},
    {"Q6_K", 210, round_q6_k},
};

namespace nb = nanobind;
template <class T> using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

// It runs on the caller's thread, so that several callers can each decode and round a slice.
void quantize(const char* format, Array<const float> weights, Array<uint8_t> blocks) {
  for (const auto& [name, tile_bytes, round_tile] : kQuantizers) {
    if (strcmp(name, format)) continue;
    const size_t tiles = weights.size() / kTile;
    if (weights.size() % kTile || blocks.size() != tiles * tile_bytes) throw std::invalid_argument("the sizes differ");
    for (size_t tile = 0; tile < tiles; ++tile) {
      round_tile(weights.data() + tile * kTile, blocks.data() + tile * tile_bytes);
    }
    return;
  }
  throw std::invalid_argument("there is no quantizer for that format");
}

}  // namespace

void bind_quantize(nb::module_& module) {
  module.def("quantize", quantize, nb::call_guard<nb::gil_scoped_release>());
  module.def("thread_count", thread_count);
}

}  // namespace trunkline
