// Matmul of many rows in seven eighths of the multiplications, by one level of Strassen's algorithm.
//
// Two tiles of rows times two panels, each cut in half along the sum, is a product of 2x2 matrices. The
// arithmetic is exact in integers, wrapping included, so the result is the plain product's to the bit.
#pragma once

#include "matmul/activations.h"

namespace trunkline {
namespace {

// A 2x2 matrix's quarters are numbered by rows. A factor is one of them, plus or minus another.
struct Factor {
  int quarter, other;
  int16_t sign;

  INLINE Bits of(Bits units, Bits others) const { return Bits(Shorts(units) + Shorts(others) * sign); }
};
constexpr int kTerms = 7;
constexpr Factor kInputFactors[kTerms] = {{0, 3, 1}, {2, 3, 1},  {0, 0, 0}, {3, 3, 0},
                                          {0, 1, 1}, {2, 0, -1}, {1, 3, -1}};
constexpr Factor kWeightFactors[kTerms] = {{0, 3, 1}, {0, 0, 0}, {1, 3, -1}, {2, 0, -1},
                                           {3, 3, 0}, {0, 1, 1}, {2, 3, 1}};

template <class Terms> INLINE Bits quarter_of_product(int quarter, Terms m) {
  switch (quarter) {
    case 0: return m(0) + m(3) - m(4) + m(6);
    case 1: return m(2) + m(4);
    case 2: return m(1) + m(3);
    default: return m(0) - m(1) + m(2) + m(5);
  }
}

template <class Dot> class StrassenProduct {
  using Weights = Panels<Dot>;
  using Stored = typename Dot::Stored;
  using Term = typename Dot::Sum[Dot::kRows][2];
  static constexpr int kTileRows = Dot::kRows;
  static constexpr int kBandRows = 2 * kTileRows;  // a band is two tiles
  static constexpr int kBlockBands = 64;

 public:
  // A block of bands shares the work of adding up the weights, which fewer rows would not repay.
  static constexpr int kLeastRows = 80;

  static bool fits(const Matmul& job, const Weights& weights) {
    return job.group_count == 1 && weights.vectors % 2 == 0 && weights.count % 2 == 0;
  }

  StrassenProduct(const Matmul& job, const Weights& weights) : job_(job), weights_(weights) {
    lay_out_scratch(Scope::loop, [&](Arena& arena) {
      tiles_ = arena.take<Bits>(size_t(kTerms) * bands_ * half_ * kTileRows);
      excesses_ = arena.take<uint32_t>(kTerms * bands_ * kTileRows);
      encodings_ = arena.take<EncodedRow>(bands_ * kBandRows);
      outliers_ = arena.take<Outlier>(size_t(bands_) * kBandRows * most_outliers_);
    });
  }

  void compute() const {
    const int blocks = ceil_div(bands_, block_bands()), pairs = weights_.count / 2;
    parallel_for(bands_, [&](int band) { encode_band(band); });
    parallel_for(blocks * pairs, [&](int task) {
      const int block = task / pairs;
      multiply_block(block * bands_ / blocks, (block + 1) * bands_ / blocks, task % pairs * 2);
    });
  }

 private:
  // Short rows come in half blocks, which the L2 cache can nearly hold.
  int block_bands() const { return weights_.matrix.inputs <= 1024 ? kBlockBands / 2 : kBlockBands; }
  Bits* tile(int term, int band) const { return tiles_ + size_t(term * bands_ + band) * half_ * kTileRows; }
  uint32_t* excesses(int term, int band) const { return excesses_ + (term * bands_ + band) * kTileRows; }

  // The last row is repeated to fill its band.
  void encode_band(int band) const {
    Bits* quarters;
    Floats* evened;
    lay_out_scratch(Scope::task, [&](Arena& arena) {
      quarters = arena.take<Bits>(4 * half_);
      evened = arena.take<Floats>(RowSpace::vectors(weights_.matrix.inputs));
    });
    for (int at = 0; at < kTileRows; ++at) {
      for (int lower = 0; lower < 2; ++lower) {
        const int row = band * kBandRows + lower * kTileRows + at;
        const auto put = [=](int vector, Bits units) { quarters[2 * lower * half_ + vector] = units; };
        const RowSpace space{evened, outliers_ + size_t(row) * most_outliers_};
        encodings_[row] = encode_input(job_, min(row, rows_ - 1), weights_, kLargestInStrassen, space, put);
        // A broken row's units may be out of range, and would spoil its partner. Its scale keeps it broken.
        if (!__builtin_isfinite(encodings_[row].scale)) {
          memset(quarters + 2 * lower * half_, 0, 2 * half_ * sizeof(Bits));
        }
      }
      Bits excess[kTerms] = {};
      for (int vector = 0; vector < half_; ++vector) {
        Bits units[4];
        UNROLL for (int quarter = 0; quarter < 4; ++quarter) units[quarter] = quarters[quarter * half_ + vector];
        UNROLL for (int term = 0; term < kTerms; ++term) {
          const Factor factor = kInputFactors[term];
          const Bits sum = factor.of(units[factor.quarter], units[factor.other]);
          tile(term, band)[vector * kTileRows + at] = sum;
          excess[term] += Dot::excess(sum);
        }
      }
      UNROLL for (int term = 0; term < kTerms; ++term) excesses(term, band)[at] = lane_sum(excess[term]);
    }
  }

  // One term at a time, so that its factor of the weights stays in the L1 cache.
  void multiply_block(int first_band, int end_band, int panel) const {
    const int bands = end_band - first_band;
    Stored* factor;
    Term(*terms)[kTerms];
    lay_out_scratch(Scope::task, [&](Arena& arena) {
      factor = arena.take<Stored>(half_ * kLanes * kPanelWidth);
      terms = arena.take<Term[kTerms]>(bands);
    });
    const Panel<Dot> panels[2] = {weights_[panel], weights_[panel + 1]};

    // Each product prefetches its share of the next two panels, so that memory is read at an even pace.
    const int lines = ceil_div(2 * weights_.panel_bytes(), 64), pace = ceil_div(lines, kTerms * bands);
    int line = 0;
    for (int term = 0; term < kTerms; ++term) {
      Bits excess[2];
      add_weights(kWeightFactors[term], panels, factor, excess);
      for (int band = first_band; band < end_band; ++band) {
        for (const int end = min(lines, line + pace); line < end; ++line) weights_.prefetch(panel + 2, line);
        if (term == kTerms - 1) prefetch_band(band, panel);
        multiply(tile(term, band), excesses(term, band), factor, excess, terms[band - first_band][term]);
        if (term == kTerms - 1) store_band(band, panel, terms[band - first_band]);
      }
    }
  }

  NOINLINE void add_weights(Factor factor, const Panel<Dot>* panels, Stored* sum, Bits* excess) const {
    const Dealt<kStreams> dealt = panels[0].dealt;
    const auto start = [&](int quarter) { return panels[quarter % 2].units + dealt.offset(quarter / 2 * half_, 0); };
    const Stored *units = start(factor.quarter), *others = start(factor.other);
    Bits total[2] = {};
    for (int left = half_; left; --left, units += dealt.offset(1, 0), others += dealt.offset(1, 0)) {
      UNROLL for (int lane = 0; lane < kLanes; lane += 2, sum += 2 * kPanelWidth) {
        UNROLL for (int v = 0; v < 2; ++v) {
          Bits pair[2];
          UNROLL for (int step = 0; step < 2; ++step) {
            const size_t at = dealt.offset(0, lane + step) + v * kLanes;
            pair[step] = factor.of(Dot::load_units(units + at), Dot::load_units(others + at));
            Dot::store_units(sum + step * kPanelWidth + v * kLanes, pair[step]);
          }
          total[v] += Dot::excess(pair[0], pair[1]);
        }
      }
    }
    excess[0] = total[0], excess[1] = total[1];
  }

  NOINLINE void multiply(const Bits* tile, const uint32_t* row_excesses, const Stored* factor, const Bits* excess,
                         Term result) const {
    Sums<Dot, kTileRows> sums;
    UNROLL for (int row = 0; row < kTileRows; ++row) {
      UNROLL for (int v = 0; v < 2; ++v) sums.at[row][v] = Ints(-excess[v] - broadcast(row_excesses + row));
    }
    sums.multiply(tile, factor, half_);
    sums.copy_to(result);
  }

  INLINE void prefetch_band(int band, int panel) const {
    for (int row = band * kBandRows; row < (band + 1) * kBandRows; ++row) {
      UNROLL for (int right = 0; right < 2; ++right) __builtin_prefetch(weights_.output(job_, row, panel + right), 1);
    }
  }

  NOINLINE void store_band(int band, int panel, const Term* terms) const {
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
      const int first = band * kBandRows + quarter / 2 * kTileRows;
      const int count = min(kTileRows, rows_ - first);
      emit_scaled(job_, weights_, panel + quarter % 2, encodings_, first, count, [=](int row, int v) {
        return Ints(quarter_of_product(quarter, [=](int term) { return Bits(terms[term][row][v]); }));
      });
    }
  }

  const Matmul& job_;
  const Weights& weights_;
  const int rows_ = job_.groups[0].rows;
  const int bands_ = ceil_div(rows_, kBandRows);
  const int half_ = weights_.vectors / 2;  // vectors
  const int most_outliers_ = RowSpace::most_outliers(weights_.matrix.inputs);  // in a row
  Bits* tiles_;         // the inputs' factors: [term, band]
  uint32_t* excesses_;  // [term, band, row]
  EncodedRow* encodings_;
  Outlier* outliers_;
};

}  // namespace
}  // namespace trunkline
