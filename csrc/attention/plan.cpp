#include "attention/plan.h"

#include <algorithm>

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

AttentionPlan::AttentionPlan(const Read* reads, int read_count, const int32_t* slots, int rows, Heads heads)
    : heads_(heads) {
  size_t slot_count = 0;
  for (int index = 0; index < read_count; ++index) slot_count += reads[index].keys;
  slots_.assign(slots, slots + slot_count);

  const int tile_rows = std::max(1, tile_queries(heads) / heads.group());
  std::vector<AttentionTask> tiles;
  const int32_t* read_slots = slots_.data();
  for (const Read* read = reads; read < reads + read_count; read_slots += read++->keys) {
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
  assign_parts(pieces, rows);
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

void AttentionPlan::assign_parts(std::vector<AttentionTask>& tasks, int rows) {
  std::vector<int> coverage(rows);
  for (const auto& task : tasks) {
    for (int row = 0; row < task.rows; ++row) ++coverage[task.first_row + row];
  }
  parts_of_row_.resize(rows);
  int parts = 0;
  for (auto& task : tasks) {
    const auto first = coverage.begin() + task.first_row;
    if (*std::max_element(first, first + task.rows) == 1) continue;
    task.first_part = parts;
    for (int row = 0; row < task.rows; ++row) parts_of_row_[task.first_row + row].push_back(parts++);
  }
  for (int row = 0; row < rows; ++row) {
    if (!parts_of_row_[row].empty()) merged_rows_.push_back(row);
  }
  part_weights_.resize(size_t(parts) * heads_.query);
  parts_.resize(part_weights_.size() * heads_.dim);
}

void AttentionPlan::run(const Variant& variant, Pool pool, const float* queries, int64_t query_stride,
                        float score_divisor, float* output) {
  const Attention job{heads_, pool, queries, query_stride, score_divisor, output, parts_.data(), part_weights_.data()};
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
