// Evens out a weight's input channels before it is rounded to integers.
//
// A row of integers has one scale, so a channel that is thousands of times the rest would leave them no bits.
// Models have such channels, usually large on one side of a product and small on the other. So each channel of
// the weight is divided by its own scale, and the same channel of the activations is multiplied by it.
#pragma once

#include "simd.h"
#include "threads.h"

namespace trunkline {
namespace {

// The rows of the weights that one matrix stacks. A gated matrix has all of its gates first.
template <class T> struct WeightRows {
  const void* const* rows;
  int count, inputs;

  const T* operator[](int row) const { return static_cast<const T*>(rows[row]); }
};

template <class T> WeightRows<T> rows_of(const Matrix& matrix, const void* const* rows, T*) {
  return {rows, matrix.outputs * (matrix.gated ? 2 : 1), matrix.inputs};
}

// Finds scales that give every channel the same length once every row has the same length, since rows may be
// as uneven as channels. Rescaling a channel changes its scale alike, and so leaves the integers much as they were.
template <class T> class EvenChannels {
 public:
  // `scales` has room for whole vectors. A channel of zeros gets zero.
  EvenChannels(const WeightRows<T>& rows, float* scales) : rows_(rows), scales_(reinterpret_cast<Floats*>(scales)) {
    lay_out_scratch(Scope::loop, [&](Arena& arena) {
      inverses_ = arena.take<Floats>(vectors_);
      probe_ = arena.take<Floats>(vectors_);
      lowest_ = arena.take<Floats>(vectors_);
      totals_ = arena.take<Floats>(size_t(kParts) * vectors_);
    });
    sweep([&](int row, Floats* largest) { raise(rows_[row], largest); });
    for (int v = 0; v < vectors_; ++v) set_scale(v, largest(v));
    balance();
    balance();  // the first started from maxima, which one large row may have set
    temper();
  }

  // Embeddings lie far to one side of zero, in the channels where activations are largest too, and 8 bits cannot
  // spare that range. If the rows have such a mean, this writes it to `mean` and from here on leaves it out of them.
  bool center(float* mean) {
    if (rows_.count < kLeastCenteredRows) return false;
    sum_unit_rows([](Floats x) { return x; }, kSampledRows);
    Floats squares{};
    for (int v = 0; v < vectors_; ++v) probe_[v] = total(v), squares += probe_[v] * probe_[v];
    const float sampled = ceil_div(rows_.count, kSampledRows), length = __builtin_sqrtf(lane_sum(squares));
    if (length < kLeastMeanLength * sampled) return false;
    for (int v = 0; v < vectors_; ++v) {
      store(mean + v * kLanes, probe_[v] / length * scales_[v]);
      probe_[v] *= inverses_[v] / length;
    }
    mean_ = mean;
    balance();
    temper();
    return true;
  }

  struct Row {
    const float* evened;  // in the task's scratch
    float means;          // how many times the mean was taken from it
  };

  Row operator[](int row) const {
    Floats* const evened = reinterpret_cast<Floats*>(scratch(vectors_ * sizeof(Floats)));
    const T* const weights = rows_[row];
    float means = 0;
    if (mean_) {
      Floats products{};
      for (int v = 0; v < vectors_; ++v) products += part(weights, v) * probe_[v];
      means = lane_sum(products);
      for (int v = 0; v < vectors_; ++v) {
        evened[v] = (part(weights, v) - means * load(mean_ + v * kLanes)) * inverses_[v];
      }
    } else {
      for (int v = 0, end = vectors_; v < end; ++v) evened[v] = part(weights, v) * inverses_[v];
    }
    return {reinterpret_cast<const float*>(evened), means};
  }

 private:
  static constexpr int kParts = 16;  // whatever the number of threads, so that the sums are always the same
  static constexpr float kLeastScale = 1e-37f;  // that has an inverse
  static constexpr int kSampledRows = 7;        // one in so many goes into the mean
  static constexpr int kLeastCenteredRows = 1024;  // fewer could have a long mean by chance
  static constexpr float kLeastMeanLength = 0.25f;  // of rows whose length is 1
  // Both are relative to a channel's root mean square. Gaussian weights come to 1 bit and to about 4.
  static constexpr float kSpareBitsBelow = 2;  // for its geometric mean
  static constexpr float kLargestEvenedWeight = 8;

  INLINE Floats part(const T* row, int v) const { return load(row + v * kLanes, rows_.inputs - v * kLanes); }

  void set_scale(int v, Floats scale) {
    scales_[v] = scale;
    inverses_[v] = scale > kLeastScale ? 1 / scale : Floats{};
  }

  void balance() {
    sum_unit_rows([](Floats x) { return x * x; });
    for (int v = 0; v < vectors_; ++v) set_scale(v, scales_[v] * root(total(v) * (float(rows_.inputs) / rows_.count)));
  }

  // A few weights can make their channel look large, and evening it out would cost the other rows their bits. Or
  // they are all that a small channel has, and would swamp their own rows. So a scale rises above the typical one only
  // as far as most rows bear out, and falls below it only as far as all do.
  void temper() {
    const float typical = typical_scale(), unit = __builtin_sqrtf(rows_.inputs);
    sum_unit_rows([=](Floats x) { return x != 0 ? rough_log2(magnitude(x) * unit) : Floats{}; });
    for (int v = 0; v < vectors_; ++v) {
      lowest_[v] = scales_[v] * exp2(min(total(v) / float(rows_.count) + kSpareBitsBelow, Floats{}));
    }
    sweep([&](int row, Floats* largest) { raise_by_rest((*this)[row].evened, largest); });
    for (int v = 0; v < vectors_; ++v) {
      const Floats highest = scales_[v] * max(largest(v) * unit / kLargestEvenedWeight, splat(1));
      set_scale(v, max(lowest_[v], min(splat(typical), highest)));
    }
  }

  // The geometric mean, without the channels of zeros.
  float typical_scale() const {
    Floats logs{}, count{};
    for (int v = 0; v < vectors_; ++v) {
      logs += scales_[v] > 0 ? rough_log2(scales_[v]) : Floats{};
      count += scales_[v] > 0 ? splat(1) : Floats{};
    }
    return __builtin_exp2f(lane_sum(logs) / max(lane_sum(count), 1.f));
  }

  // A positive float's bits are its logarithm, to within a tenth.
  static INLINE Floats rough_log2(Floats x) { return __builtin_convertvector(Ints(x), Floats) * 0x1p-23f - 127; }

  template <class Visit> void sweep(Visit visit) const {
    parallel_for(kParts, [&](int task) {
      Floats* const totals = totals_ + task * vectors_;
      memset(totals, 0, vectors_ * sizeof(Floats));
      const int64_t count = rows_.count;
      for (int row = task * count / kParts; row < (task + 1) * count / kParts; ++row) visit(row, totals);
    });
  }

  template <class Combine> Floats total(int v, Combine combine) const {
    Floats result{};
    for (int task = 0; task < kParts; ++task) result = combine(result, totals_[task * vectors_ + v]);
    return result;
  }
  Floats total(int v) const { return total(v, [](Floats a, Floats b) { return a + b; }); }
  Floats largest(int v) const { return total(v, [](Floats a, Floats b) { return max(a, b); }); }

  // These three pass over what is not finite, which then spoils its own row alone.
  INLINE void raise(const T* row, Floats* largest) const {
    for (int v = 0, end = vectors_; v < end; ++v) {
      const Floats size = magnitude(part(row, v));
      largest[v] = max(largest[v], size < __builtin_inff() ? size : Floats{});
    }
  }

  // Relative to the length of the row without its largest weight, which would otherwise hide its own size.
  INLINE void raise_by_rest(const float* evened, Floats* largest) const {
    const auto size = [=](int v) { return magnitude(load(evened + v * kLanes)); };
    Floats most{}, squares{};
    for (int v = 0, end = vectors_; v < end; ++v) most = max(most, size(v));
    const float top = lane_max(most);
    for (int v = 0, end = vectors_; v < end; ++v) squares += size(v) == top ? Floats{} : size(v) * size(v);
    const float inverse = 1 / __builtin_sqrtf(lane_sum(squares));
    if (!__builtin_isfinite(inverse * top)) return;
    for (int v = 0, end = vectors_; v < end; ++v) largest[v] = max(largest[v], size(v) * inverse);
  }

  template <class Term> void sum_unit_rows(Term term, int stride = 1) const {
    sweep([&](int row, Floats* sums) {
      if (row % stride) return;
      const float* const evened = (*this)[row].evened;
      const float inverse = 1 / __builtin_sqrtf(dot(evened, evened, vectors_ * kLanes));
      if (!__builtin_isfinite(inverse) || inverse == 0) return;
      for (int v = 0, end = vectors_; v < end; ++v) sums[v] += term(load(evened + v * kLanes) * inverse);
    });
  }

  const WeightRows<T> rows_;
  const int vectors_ = ceil_div(rows_.inputs, kLanes);
  Floats *const scales_, *inverses_;
  const float* mean_ = nullptr;
  Floats* probe_;   // whose product with a row is how many times that holds the mean
  Floats* lowest_;  // that each scale may become
  Floats* totals_;  // [part, vector]
};

}  // namespace
}  // namespace trunkline
