// Divides a step's attention into tasks of similar cost, once for all layers.
#pragma once

#include <vector>

#include "api.h"

namespace trunkline {

struct Read {
  int first_row;
  int rows;
  int keys;
  int causal;
  int window;
};

class AttentionPlan {
 public:
  // `slots` holds each read's slots, one read after another.
  AttentionPlan(const Read* reads, int read_count, const int32_t* slots, int rows, Heads heads);

  void run(const Variant& variant, Pool pool, const float* queries, int64_t query_stride, float score_divisor,
           float* output);

 private:
  std::vector<AttentionTask> split(const std::vector<AttentionTask>& tiles) const;
  void assign_parts(std::vector<AttentionTask>& tasks, int rows);

  Heads heads_;
  std::vector<int32_t> slots_;
  std::vector<AttentionTask> tasks_;
  std::vector<std::vector<int>> parts_of_row_;
  std::vector<int> merged_rows_;
  std::vector<float> parts_, part_weights_;
};

}  // namespace trunkline
