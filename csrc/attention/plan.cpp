#include "attention/plan.h"

#include <algorithm>

#include "program.h"
#include "threads.h"

namespace trunkline {
namespace {

// Enough queries to pay for repacking the keys, and few enough that their state stays in the L2 cache.
int tile_queries(Heads heads) { return heads.dim > 128 ? 192 : 384; }
// Few, since each piece of a tile starts with nothing prefetched, packs its queries and merges its results.
constexpr int kTasksPerThread = 3;
constexpr int kLeastKeys = 192;
constexpr int kMergeRowsPerTask = 8;

// Reading a key costs about as much as two rows' arithmetic on it.
int64_t cost(const AttentionTask& task) { return int64_t{task.keys} * (task.rows + 2); }

}  // namespace

AttentionPlan::AttentionPlan(const std::vector<Read>& reads, int rows, Heads heads)
    : heads_(heads), rows_(rows), slots_(std::make_shared<std::vector<int32_t>>()) {
  for (const Read& read : reads) {
    const bool has_keys = read.keys >= (read.causal ? read.rows : 1) && read.window > 0;
    require(has_keys && read.first_row >= 0 && read.first_row + read.rows <= rows, "a read is out of range");
    slots_->insert(slots_->end(), read.slots, read.slots + read.keys);
  }
  uint32_t highest = 0;
  for (const uint32_t slot : *slots_) highest = std::max(highest, slot);
  highest_slot_ = highest;

  const int tile_rows = std::max(1, tile_queries(heads) / heads.group());
  std::vector<AttentionTask> tiles;
  const int32_t* read_slots = slots_->data();
  for (auto read = reads.begin(); read != reads.end(); read_slots += read++->keys) {
    for (int row = 0; row < read->rows; row += tile_rows) {
      const int count = std::min(tile_rows, read->rows - row);
      const int visible = read->causal ? read->keys - read->rows + row + 1 : read->keys;
      const int keys = std::min(read->keys, visible + count - 1);
      const int passed = std::max(0, visible - read->window);
      tiles.push_back(
          {read_slots + passed, keys - passed, visible - passed, read->window, 0, read->first_row + row, count, -1});
    }
  }
  std::vector<AttentionTask> pieces = split(tiles);
  assign_parts(pieces);
  for (int head = 0; head < heads.key_value; ++head) {
    for (AttentionTask task : pieces) {
      task.head = head;
      tasks_.push_back(task);
    }
  }
}

// By key range, since heads and rows alone do not divide evenly over the threads.
std::vector<AttentionTask> AttentionPlan::split(const std::vector<AttentionTask>& tiles) const {
  if (thread_count() == 1) return tiles;
  int64_t total = 0;
  for (const auto& tile : tiles) total += cost(tile) * heads_.key_value;
  const int64_t target = total / (thread_count() * kTasksPerThread) + 1;
  std::vector<AttentionTask> pieces;
  for (const auto& tile : tiles) {
    const int count = std::min<int64_t>(cost(tile) / target + 1, tile.keys / kLeastKeys + 1);
    const int size = ((tile.keys + count - 1) / count + 47) / 48 * 48;
    for (int first = 0; first < tile.keys; first += size) {
      AttentionTask piece = tile;
      piece.slots += first;
      piece.keys = std::min(size, tile.keys - first);
      piece.visible -= first;
      pieces.push_back(piece);
    }
  }
  return pieces;
}

void AttentionPlan::assign_parts(std::vector<AttentionTask>& tasks) {
  std::vector<int> coverage(rows_);
  for (const auto& task : tasks) {
    for (int row = 0; row < task.rows; ++row) ++coverage[task.first_row + row];
  }
  parts_of_row_.resize(rows_);
  for (auto& task : tasks) {
    const auto first = coverage.begin() + task.first_row;
    if (*std::max_element(first, first + task.rows) == 1) continue;
    task.first_part = part_count_;
    for (int row = 0; row < task.rows; ++row) parts_of_row_[task.first_row + row].push_back(part_count_++);
  }
  for (int row = 0; row < rows_; ++row) {
    if (!parts_of_row_[row].empty()) merged_rows_.push_back(row);
  }
}

void AttentionPlan::run(const Variant& variant, Pool pool, const float* queries, float score_divisor,
                        float* output) const {
  Attention job{heads_, pool, queries, score_divisor, output, nullptr, nullptr};
  lay_out_scratch(Scope::loop, [&](Arena& arena) {
    job.parts = arena.take<float>(size_t(part_count_) * heads_.query * heads_.dim);
    job.part_weights = arena.take<float>(size_t(part_count_) * heads_.query);
  });
  parallel_for(tasks_.size(), [&](int index) { variant.attend(job, tasks_[index]); });
  const int merged = merged_rows_.size();
  parallel_for((merged + kMergeRowsPerTask - 1) / kMergeRowsPerTask, [&](int task) {
    for (int at = task * kMergeRowsPerTask; at < std::min(merged, (task + 1) * kMergeRowsPerTask); ++at) {
      const auto& parts = parts_of_row_[merged_rows_[at]];
      variant.merge(job, merged_rows_[at], parts.data(), parts.size());
    }
  });
}

}  // namespace trunkline
