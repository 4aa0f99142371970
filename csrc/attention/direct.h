// A block's products for a few queries, as in decoding. Memory bounds them, so rows are read where they lie.
//
// The results are those of packed.h to the bit: sums of integers are exact, and sums of floats are in the same order.
#pragma once

#include "attention/batch.h"

namespace trunkline {
namespace {

constexpr int kMostDirectQueries = kSumRegisters / 3;  // past which repacking pays

// Multiplies a run of a head's vectors for some keys, and leaves each product spread over a vector.
template <class Dot, int Vectors, int Queries, int KeyVectors, class T>
INLINE void add_key_products(const BatchProduct<Dot>& product, const BlockRows<T>& keys, int first_key, int start,
                             bool is_first, Ints (&spread)[KeyVectors][Queries][kLanes], Prefetcher& ahead) {
  constexpr int kPairs = Vectors / 2;
  const BlockRows<T> part = keys.from(start * kLanes);
  Floats rounders[Vectors] = {};
  Bits queries[kPairs][Queries];
  UNROLL for (int v = 0; v < (kRounds<Dot, T> ? Vectors : 0); ++v) pin(rounders[v] = (keys.rounders + start)[v]);
  UNROLL for (int pair = 0; pair < kPairs; ++pair) {
    const Bits* const given = (product.rows + start / 2)[pair];
    UNROLL for (int query = 0; query < Queries; ++query) pin(queries[pair][query] = given[query]);
  }
  NO_UNROLL for (int vector = 0; vector < KeyVectors; ++vector) {
    UNROLL for (int key = 0; key < kLanes; ++key) {
      if (key * Vectors * kLanes % 128 == 0) ahead.advance();
      const T* const row = part.row(first_key + vector * kLanes, key);
      Bits units[kPairs];
      UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        pin(units[pair] = key_units<Dot>(row + pair * kPanelWidth, rounders + 2 * pair));
      }
      UNROLL for (int query = 0; query < Queries; ++query) {
        Ints sum = is_first ? Ints{} : spread[vector][query][key];
        UNROLL for (int pair = 0; pair < kPairs; ++pair) sum = Dot::add_product(sum, queries[pair][query], units[pair]);
        pin(sum);
        spread[vector][query][key] = sum;
      }
    }
  }
}

// For integers alone. A key's elements are in the lanes, so floats would be summed in another order.
template <class Dot, int Queries, class T>
NOINLINE void stream_keys(const BatchProduct<Dot> product, const BlockRows<T> keys, Prefetcher& prefetcher) {
  constexpr int kKeys = 32;  // at once
  Prefetcher ahead = prefetcher;
  NO_UNROLL for (int first = 0; first < kBlockKeys; first += kKeys) {
    Ints spread[kKeys / kLanes][Queries][kLanes];
    for_each_run<4>(keys.vectors, [&](int start, auto run) INLINED {
      if (start == 0) return add_key_products<Dot, run.value>(product, keys, first, 0, true, spread, ahead);
      add_key_products<Dot, run.value>(product, keys, first, start, false, spread, ahead);
    });
    NO_UNROLL for (int v = 0; v < kKeys / kLanes; ++v) {
      Ints* const scores = product.sums[first / kLanes + v];
      UNROLL for (int query = 0; query < Queries; ++query) scores[query] = lane_sums(spread[v][query]);
    }
  }
  prefetcher.continue_from(ahead);
}

// Sums a run of a head's vectors over the keys.
template <class Dot, int Vectors, int Queries, class T>
INLINE void sum_values(const BatchProduct<Dot>& product, const BlockRows<T>& values, int start, Prefetcher& ahead) {
  constexpr int kKeys = kLanes * Dot::kDepth;  // in a vector of weights
  Floats rounders[Vectors] = {};
  UNROLL for (int v = 0; v < (kRounds<Dot, T> ? Vectors : 0); ++v) rounders[v] = (values.rounders + start)[v];
  const BlockRows<T> part = values.from(start * kLanes);
  const Range keys{product.panels.first * kPanelWidth, product.panels.end * kPanelWidth};
  const ForBatch<Bits>* weights = product.rows + keys.first / kKeys;
  typename Dot::Sum sums[Queries][Vectors] = {};
  NO_UNROLL for (int first = keys.first; first < keys.end; first += kKeys, ++weights) {
    Bits units[kLanes][Vectors];  // each is made a turn before it is multiplied
    const auto make = [&](int unit) INLINED {
      UNROLL for (int v = 0; v < Vectors; v += 2) {
        value_units<Dot>(part.from(v * kLanes), first, unit, rounders + v, units[unit] + v);
      }
    };
    make(0);
    UNROLL for (int unit = 0; unit < kLanes; ++unit) {
      if (unit * Vectors * kLanes % 128 == 0) ahead.advance();
      if (unit + 1 < kLanes) make(unit + 1);
      UNROLL for (int query = 0; query < Queries; ++query) {
        const Bits weight = broadcast(reinterpret_cast<const uint32_t*>(*weights + query) + unit);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          pin(sums[query][v] = Dot::add_product(sums[query][v], weight, units[unit][v]));
        }
      }
    }
  }
  UNROLL for (int query = 0; query < Queries; ++query) {
    UNROLL for (int v = 0; v < Vectors; ++v) (product.sums + start)[v][query] = sums[query][v];
  }
}

template <class Dot, int Queries, class T>
NOINLINE void stream_values(const BatchProduct<Dot> product, const BlockRows<T> values, Prefetcher& prefetcher) {
  // A sum of floats waits for the one before, so a query or two need more sums under way.
  constexpr int kVectors = !Dot::kScaled && Queries <= 2 ? 4 : 2;
  Prefetcher ahead = prefetcher;
  for_each_run<kVectors>(values.vectors, [&](int start, auto run) INLINED {
    sum_values<Dot, run.value, Queries>(product, values, start, ahead);
  });
  prefetcher.continue_from(ahead);
}

template <class Dot, class T>
INLINE void multiply_keys_directly(const BatchProduct<Dot>& product, const BlockRows<T>& keys, Prefetcher& ahead) {
  with_count<kMostDirectQueries>(product.queries,
                                 [&](auto queries) { stream_keys<Dot, queries.value>(product, keys, ahead); });
}

template <class Dot, class T>
INLINE void multiply_values_directly(const BatchProduct<Dot>& product, const BlockRows<T>& values, Prefetcher& ahead) {
  with_count<kMostDirectQueries>(product.queries,
                                 [&](auto queries) { stream_values<Dot, queries.value>(product, values, ahead); });
}

}  // namespace
}  // namespace trunkline
