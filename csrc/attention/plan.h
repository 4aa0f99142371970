// Divides a step's attention into tasks of similar cost, once for all layers.
#pragma once

#include <memory>
#include <vector>

#include "api.h"

namespace trunkline {

constexpr int kNoWindow = 1 << 30;

// As in kernels/interface.py.
struct Read {
  int first_row;
  int rows;
  const int32_t* slots;
  int keys;
  bool causal;
  int window;
  int position;
};

class AttentionPlan {
 public:
  AttentionPlan() = default;
  AttentionPlan(const std::vector<Read>& reads, int rows, Heads heads);

  bool fits(int rows, int query_width, const Pool& pool) const {
    const bool same_heads = query_width == heads_.query * heads_.dim && pool.heads == heads_.key_value;
    return rows == rows_ && same_heads && pool.dim == heads_.dim && highest_slot_ < pool.slots;
  }

  void run(const Variant& variant, Pool pool, const float* queries, float score_divisor, const float* sinks,
           float* output) const;

 private:
  void assign_parts(std::vector<AttentionTask>& tasks);
  void deal(std::vector<AttentionTask>& pieces);

  Heads heads_{};
  int rows_ = 0, part_count_ = 0;
  uint32_t highest_slot_ = 0;  // unsigned, so that a negative slot is out of range too
  std::shared_ptr<std::vector<int32_t>> slots_;  // shared with copies of the plan, whose tasks point into it
  std::vector<AttentionTask> tasks_;
  std::vector<std::vector<Part>> parts_of_row_;
  std::vector<int> merged_rows_;
};

}  // namespace trunkline
