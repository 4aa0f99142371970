// Runs one task of attention, block by block. The same code serves a decode step's few queries and a prefill's many.
#pragma once

#include "attention/floats.h"

#if defined(__AVX2__)
#include "attention/int8.h"
#include "attention/integers.h"
#endif

namespace trunkline {
namespace {

// Stands in for attention in integers where the pool's dtype or the processor rules it out.
struct NoIntegers {
  template <class Block> NoIntegers(Block&, Prefetcher&, ResultTree&) {}
  void lay_out(Arena&, bool) {}
  void open_block() {}
  uint32_t attend(const QueryBatch& batch) { return (1u << batch.size()) - 1; }
};

template <class T> struct IntegersFor : NoIntegers {
  using NoIntegers::NoIntegers;
};
#if defined(__AVX2__)
template <> struct IntegersFor<Bfloat16> : IntegerAttention {
  using IntegerAttention::IntegerAttention;
};
template <> struct IntegersFor<int8_t> : Int8Attention {
  using Int8Attention::Int8Attention;
};
#endif

// Queries are numbered through the task's rows, and within a row through the head's group.
template <class T> class TaskAttention {
 public:
  // `next` is the task that this thread will probably run next, if any.
  TaskAttention(const Attention& job, const AttentionTask& task, const AttentionTask* next)
      : job_(job), task_(task), next_(next) {
    const int blocks = (task.position + task.keys - 1) / kBlockKeys - task.position / kBlockKeys + 1;
    const int most_waiting = 33 - __builtin_clz(blocks);  // two more than the logarithm
    lay_out_scratch(Scope::task, [&](Arena& arena) {
      block_.lay_out(arena);
      integers_.lay_out(arena, query_count_ > kBatchQueries);
      floats_.lay_out(arena, query_count_ > kBatchQueries);
      queries_ = arena.take<Floats>(query_count_ * vectors_);
      if constexpr (kIsInt8<T>) transformed_ = arena.take<float>(dim_);
      results_.lay_out(arena, most_waiting);
    });
  }

  void run() {
    for (int query = 0; query < query_count_; ++query) {
      prefetch_head(job_.queries + index_of(task_.first_row, query + kQueriesAhead) * dim_);
      const float* head = job_.queries + index_of(task_.first_row, query) * dim_;
      if constexpr (kIsInt8<T>) {
        to_stored_basis(head, job_.pool.key_channel_scales + task_.head * dim_, dim_, transformed_);
        head = transformed_;
      }
      to_pair_order<T>(head, kLog2E / job_.score_divisor, dim_, queries_ + query * vectors_);
    }
    for (int key = 0, count; key < task_.keys; key += count) {
      count = keys_in_block(task_, key);
      const bool is_last = key + count == task_.keys;
      if (!is_last) ahead_.aim(task_.head, task_.slots + key + count, keys_in_block(task_, key + count));
      if (is_last && next_) ahead_.aim(next_->head, next_->slots, keys_in_block(*next_, 0));
      results_.open(task_.position + key, is_last ? kEndPosition : task_.position + key + count);
      attend_block(key, count);
    }
    for (int query = 0; query < query_count_; ++query) hand_over(query);
  }

 private:
  static constexpr int kQueriesAhead = 8;  // that are prefetched

  enum class Sight { none, part, whole };  // how much of a block a query sees

  static int keys_in_block(const AttentionTask& task, int key) {
    return min(task.keys - key, kBlockKeys - (task.position + key) % kBlockKeys);
  }

  INLINE size_t index_of(int first_row, int query) const {
    return size_t(first_row + query / group_) * job_.heads.query + task_.head * group_ + query % group_;
  }

  INLINE void prefetch_head(const float* head) const {
    for (int at = 0; at < dim_; at += 64 / sizeof(float)) __builtin_prefetch(head + at);
  }

  // The rows see none of the block, then a part, all of it, a part again once their window has moved on, and none.
  void attend_block(int key, int count) {
    const int offset = (task_.position + key) % kBlockKeys;
    first_row_end_ = task_.visible - key + offset;
    block_.open(task_.slots + key, {offset, offset + count}, ahead_);
    integers_.open_block();
    floats_.open_block();
    const auto queries_before = [&](int row) { return max(0, min(row, task_.rows)) * group_; };
    const auto row_with_end = [&](int end) { return end - first_row_end_; };
    const Range seeing{queries_before(row_with_end(block_.present.first + 1)),
                       queries_before(row_with_end(block_.present.end + task_.window))};
    Range whole{queries_before(row_with_end(kBlockKeys)), queries_before(row_with_end(task_.window + 1))};
    if (count < kBlockKeys || whole.size() <= 0) whole = {seeing.end, seeing.end};
    attend_queries({0, seeing.first}, Sight::none);
    attend_queries({seeing.first, whole.first}, Sight::part);
    attend_queries(whole, Sight::whole);
    attend_queries({whole.end, seeing.end}, Sight::part);
    attend_queries({seeing.end, query_count_}, Sight::none);
  }

  INLINE void attend_queries(Range queries, Sight sight) {
    for (int first = queries.first; first < queries.end; first += kBatchQueries) {
      const Range batch{first, min(first + kBatchQueries, queries.end)};
      if (sight == Sight::none) results_.add_no_keys(batch);
      if (sight == Sight::whole) attend_in_whole(batch);
      if (sight == Sight::part) attend_in_part(batch);
    }
  }

  INLINE QueryBatch batch_of(Range queries) const { return {queries, queries_ + queries.first * vectors_}; }

  // In integers, but for the runs of queries that those cannot serve.
  void attend_in_whole(Range batch) {
    uint32_t unfit = integers_.attend(batch_of(batch));
    if (!unfit) return;
    for (int first = batch.first, end = first; first < batch.end; first = end) {
      const bool is_unfit = unfit & 1;
      for (; end < batch.end && (unfit & 1) == is_unfit; unfit >>= 1) ++end;
      is_unfit ? floats_.attend(batch_of({first, end}), nullptr) : attend_in_whole({first, end});
    }
  }

  NOINLINE void attend_in_part(Range batch) {
    Range seen[kBatchQueries];
    for (int query = batch.first; query < batch.end; ++query) {
      const int end = first_row_end_ + query / group_;
      seen[query - batch.first] = {max(block_.present.first, end - task_.window), min(block_.present.end, end)};
    }
    floats_.attend(batch_of(batch), seen);
  }

  INLINE void hand_over(int query) const {
    if (task_.first_part < 0) {
      prefetch_head(job_.output + index_of(task_.first_row, query + kQueriesAhead) * dim_);
      float* const to = job_.output + index_of(task_.first_row, query) * dim_;
      results_.write_average<T>(nullptr, job_, query, task_.head * group_ + query % group_, to);
    } else {
      results_.write_partial(query, job_.parts + index_of(task_.first_part, query) * partial_size(dim_));
    }
  }

  const Attention& job_;
  const AttentionTask& task_;
  const AttentionTask* const next_;
  const int dim_ = job_.heads.dim, vectors_ = head_vectors(dim_);
  const int group_ = job_.heads.group(), query_count_ = task_.rows * group_;
  Prefetcher ahead_{job_.pool, row_elements<T>(dim_) * sizeof(T)};
  ResultTree results_{query_count_, dim_};
  KvBlock<T> block_{job_.pool, task_.head};
  IntegersFor<T> integers_{block_, ahead_, results_};
  FloatAttention<T> floats_{block_, ahead_, results_};
  Floats* queries_;
  float* transformed_;  // for int8: one query in the stored basis
  int first_row_end_;  // of the keys that the first row sees, counted from the block's start
};

}  // namespace
}  // namespace trunkline
