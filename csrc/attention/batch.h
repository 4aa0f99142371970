// A batch of queries that meets a block together, and how its numbers are laid out.
#pragma once

#include "attention/block.h"

namespace trunkline {
namespace {

// Queries are the broadcast operand of both products, so any number of them fills the vectors.
constexpr int kBatchQueries = 24;  // whole tiles in every arithmetic, whose scores stay in the L1 cache
constexpr int kBatchLanes = round_up(kBatchQueries, kLanes);

// A vector for each query of a batch. A query's row runs through an array of these, so the stride is a constant.
template <class Vector> using ForBatch = Vector[kBatchQueries];

struct QueryBatch {
  Range queries;        // of the task
  const Floats* heads;  // theirs, in pair order, and scaled so that scores are powers of two

  int size() const { return queries.size(); }
};

// Queries times keys, or weights times values.
template <class Dot> struct BatchProduct {
  int queries;
  Range panels;  // of the block's keys
  const ForBatch<Bits>* rows;
  const uint32_t* excesses;  // of the rows
  ForBatch<typename Dot::Sum>* sums;
};

// For each query: a key's weight is 2^(its score - most).
struct Softmaxes {
  alignas(64) float most[kBatchLanes] = {};
  alignas(64) float total_weight[kBatchLanes] = {};
};

// The `most` of a result without keys. It is finite, so that merging two of those gives no NaN, and merging one
// changes no bit of the other result.
constexpr float kNoScore = -3e38f;

}  // namespace
}  // namespace trunkline
