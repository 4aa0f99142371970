// Prepares a row of activations for a matmul. Nothing here looks at another row.
//
// Even channels do not make even rows: some tokens drive a few channels to thousands of times the rest. Such
// outliers are set aside and multiplied in float32, and the others keep the integers' whole range.
#pragma once

#include "matmul/panels.h"

namespace trunkline {
namespace {

struct Outlier {
  int input;
  float value;
};

struct EncodedRow : Encoding {
  const Outlier* outliers;
  int outlier_count;
  float mean_product;  // with a centered matrix's mean
};

// Room to encode one row in, and for its outliers, which must last until the matmul ends.
struct RowSpace {
  Floats* evened;
  Outlier* outliers;

  static int vectors(int inputs) { return round_up(ceil_div(inputs, kLanes), 2); }
  static int most_outliers(int inputs) { return inputs / 8; }
};

struct RowSizes {
  float largest, sum, squares;  // of magnitudes

  // `count` elements share `sum`. Either a few of them stand out, or a sixteenth hold nearly all of the length.
  bool uneven(int count) const { return largest * count > 128 * sum || 16 * sum * sum < count * squares; }
};

template <class Part> INLINE RowSizes measure(int vectors, Part part) {
  Floats largest{}, sum{}, squares[2] = {};
  for (int v = 0; v < vectors; v += 2) {
    const Floats a = magnitude(part(v)), b = magnitude(part(v + 1));
    largest = max(largest, max(a, b));
    sum += a + b;
    squares[0] = fma(a, a, squares[0]);
    squares[1] = fma(b, b, squares[1]);
  }
  return {lane_max(largest), lane_sum(sum), lane_sum(squares[0] + squares[1])};
}

// Moves outliers out of the row, the largest first, until it is even. Returns how many.
NOINLINE int set_outliers_aside(RowSpace space, int inputs, RowSizes& sizes) {
  const int vectors = RowSpace::vectors(inputs), room = RowSpace::most_outliers(inputs);
  Floats* const row = space.evened;
  Ints nonzero{};  // zeros lose nothing, so a sparse row is not an uneven one
  for (int v = 0; v < vectors; ++v) nonzero -= row[v] != 0;
  int left = lane_sum(Bits(nonzero)), count = 0;
  while (sizes.uneven(left)) {
    const float least = max(sizes.largest / 2, 8 * sizes.sum / left);
    const int before = count;
    for (int v = 0; v < vectors; ++v) {
      if (!any(magnitude(row[v]) > least)) continue;
      for (int lane = 0; lane < kLanes && count < room; ++lane) {
        if (__builtin_fabsf(row[v][lane]) <= least) continue;
        space.outliers[count++] = {v * kLanes + lane, row[v][lane]};
        row[v][lane] = 0;
      }
    }
    if (count == before) break;
    left -= count - before;
    sizes = measure(vectors, [=](int v) { return row[v]; });
  }
  return count;
}

// Hands `put` each vector of units, none with an element past `limit`.
template <class Dot, class Storage, class Put>
INLINE EncodedRow encode_input(const Matmul& job, int row, const Panels<Dot, Storage>& weights, float limit,
                               RowSpace space, Put put) {
  const int inputs = weights.matrix.inputs;
  const float* const input = job.input + size_t(job.sources ? job.sources[row] : row) * inputs;
  if constexpr (!Panels<Dot, Storage>::kEvened) return {{1, encode_scaled<Dot>(input, inputs, 1, put)}, nullptr, 0, 0};

  const float* const scales = weights.channel_scales();
  RowSizes sizes = measure(RowSpace::vectors(inputs), [=](int v) {
    return space.evened[v] = load(input + v * kLanes, inputs - v * kLanes) * load(scales + v * kLanes);
  });
  float scale = 1;
  int outliers = 0;
  if constexpr (Dot::kScaled) {
    if (sizes.uneven(inputs) && __builtin_isfinite(sizes.squares)) outliers = set_outliers_aside(space, inputs, sizes);
    scale = safe_scale(sizes.largest, sizes.squares, kScaledLength, limit);
  }
  const float* const evened = reinterpret_cast<const float*>(space.evened);
  const float mean_product = weights.matrix.centered ? dot(input, weights.mean(), inputs) : 0;
  return {{scale, encode_scaled<Dot>(evened, inputs, 1 / scale, put)}, space.outliers, outliers, mean_product};
}

template <class Dot, class Storage>
NOINLINE void add_outliers(const Panel<Storage>& panel, const float* scales, const EncodedRow& row, Floats* results) {
  Floats sums[2] = {};
  for (const Outlier* outlier = row.outliers; outlier < row.outliers + row.outlier_count; ++outlier) {
    UNROLL for (int v = 0; v < 2; ++v) sums[v] += weights_of_input<Dot>(panel, outlier->input, v) * outlier->value;
  }
  UNROLL for (int v = 0; v < 2; ++v) results[v] += sums[v] * load(scales + v * kLanes);
}

// Writes a panel's results for `count` rows. `sum(row, v)` gives their exact sums, counting from `first`.
template <class Dot, class Storage, class Sum>
INLINE void emit_scaled(const Matmul& job, const Panels<Dot, Storage>& weights, int panel, const EncodedRow* rows,
                        int first, int count, Sum sum) {
  const float* const scales = weights.scales(panel);
  const float* const means = Panels<Dot, Storage>::kInt8 && weights.matrix.centered ? weights.means(panel) : nullptr;
  weights.emit(job, panel, first, count, [&](int at, Floats* results) {
    const EncodedRow& row = rows[first + at];
    UNROLL for (int v = 0; v < 2; ++v) results[v] = Dot::total(sum(at, v)) * (load(scales + v * kLanes) * row.scale);
    if (means) {
      UNROLL for (int v = 0; v < 2; ++v) results[v] += load(means + v * kLanes) * row.mean_product;
    }
    if (Dot::kScaled && __builtin_expect(row.outlier_count, 0)) {
      Floats copies[2] = {results[0], results[1]};  // so that the usual case stays in registers
      add_outliers<Dot>(weights[panel], scales, row, copies);
      results[0] = copies[0], results[1] = copies[1];
    }
  });
}

}  // namespace
}  // namespace trunkline
