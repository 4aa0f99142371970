#include "attention/plan.h"

#include <algorithm>

#include "attention/order.h"
#include "program.h"
#include "threads.h"

namespace trunkline {
namespace {

// Enough queries to pay for repacking the keys, and few enough that their state stays in the L2 cache.
int tile_queries(Heads heads) { return heads.dim > 128 ? 192 : 384; }
// Few, since each piece of a tile prepares its queries and has its results merged.
constexpr int kTasksPerThread = 3;
constexpr int kMergeRowsPerTask = 8;

// Some of a read's rows, with the keys that any of them sees.
struct Tile {
  AttentionTask task;
  // The heights of its ends in the order of merging. Where the rows' keys begin or end, nothing is merged.
  int start_height, end_height;
};

// Reading a key costs about as much as two rows' arithmetic on it.
int64_t cost(const AttentionTask& task) { return int64_t{task.keys} * (task.rows + 2); }

// Cuts a tile's keys into subtrees of the order of merging, and those until they cost at most `most_cost`.
void cut(const Tile& tile, int64_t most_cost, std::vector<AttentionTask>& pieces) {
  const AttentionTask& task = tile.task;
  const int last = task.position + task.keys - 1;
  if (task.position / kBlockKeys == last / kBlockKeys) return pieces.push_back(task);
  const int height = 1 << (31 - __builtin_clz(task.position ^ last));  // the greatest of any position inside
  const bool is_subtree = height < std::min(tile.start_height, tile.end_height);
  if (is_subtree && cost(task) <= most_cost) return pieces.push_back(task);
  AttentionTask left = task, right = task;
  right.position = last / height * height;
  left.keys = right.position - task.position;
  right.slots += left.keys;
  right.keys -= left.keys;
  right.visible -= left.keys;
  cut({left, tile.start_height, height}, most_cost, pieces);
  cut({right, height, tile.end_height}, most_cost, pieces);
}

// Reads that cut a block would give a right result, but with other bits.
void check_where_reads_meet(const std::vector<Read>& reads, int rows) {
  std::vector<int> ends(rows);
  for (const Read& read : reads) {
    for (int row = read.first_row; row < read.first_row + read.rows; ++row) {
      const bool follows = read.position == ends[row] && read.position % kBlockKeys == 0;
      require(!ends[row] || follows, "a row's reads must follow each other, and meet between blocks");
      ends[row] = read.position + read.keys;
    }
  }
}

Tile tile_of(const Read& read, const int32_t* slots, int first_row, int rows) {
  const int visible = read.causal ? read.keys - read.rows + first_row + 1 : read.keys;
  const int keys = std::min(read.keys, visible + rows - 1), passed = std::max(0, visible - read.window);
  const AttentionTask task{slots + passed, read.position + passed, keys - passed, visible - passed, read.window, 0,
                           read.first_row + first_row, rows, -1};
  const bool is_first = !read.position || read.window != kNoWindow;
  return {task, is_first ? kEndPosition : height_of(read.position),
          read.causal ? kEndPosition : height_of(read.position + keys)};
}

}  // namespace

AttentionPlan::AttentionPlan(const std::vector<Read>& reads, int rows, Heads heads)
    : heads_(heads), rows_(rows), slots_(std::make_shared<std::vector<int32_t>>()) {
  for (const Read& read : reads) {
    const bool has_keys = read.keys >= (read.causal ? read.rows : 1) && read.window > 0;
    const bool has_rows = read.first_row >= 0 && read.first_row + read.rows <= rows;
    const bool has_positions = read.position >= 0 && read.position < kEndPosition - read.keys;
    require(has_keys && has_rows && has_positions, "a read is out of range");
    slots_->insert(slots_->end(), read.slots, read.slots + read.keys);
  }
  check_where_reads_meet(reads, rows);
  uint32_t highest = 0;
  for (const uint32_t slot : *slots_) highest = std::max(highest, slot);
  highest_slot_ = highest;

  const int tile_rows = std::max(1, tile_queries(heads) / heads.group());
  std::vector<Tile> tiles;
  int64_t total_cost = 0;
  const int32_t* read_slots = slots_->data();
  for (auto read = reads.begin(); read != reads.end(); read_slots += read++->keys) {
    for (int row = 0; row < read->rows; row += tile_rows) {
      tiles.push_back(tile_of(*read, read_slots, row, std::min(tile_rows, read->rows - row)));
      total_cost += cost(tiles.back().task) * heads.key_value;
    }
  }
  // Heads and rows alone do not divide evenly over the threads.
  const int64_t most_cost = thread_count() == 1 ? total_cost : total_cost / (thread_count() * kTasksPerThread);
  std::vector<AttentionTask> pieces;
  for (const Tile& tile : tiles) cut(tile, most_cost, pieces);
  assign_parts(pieces);
  deal(pieces);
}

// Each thread starts on its own stretch of the tasks. Dealing them back and forth, the costliest first, makes those
// stretches cost alike, and leaves the cheap tasks to even out the end.
void AttentionPlan::deal(std::vector<AttentionTask>& pieces) {
  std::stable_sort(pieces.begin(), pieces.end(), [](const auto& a, const auto& b) { return cost(a) > cost(b); });
  const int threads = thread_count(), count = pieces.size() * heads_.key_value;
  tasks_.reserve(count);
  for (int thread = 0; thread < threads; ++thread) {
    for (int round = 0; round * threads < count; ++round) {
      const int index = round * threads + (round % 2 ? threads - 1 - thread : thread);
      if (index >= count) break;
      tasks_.push_back(pieces[index / heads_.key_value]);
      tasks_.back().head = index % heads_.key_value;
    }
  }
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
    for (int row = 0; row < task.rows; ++row) {
      parts_of_row_[task.first_row + row].push_back({part_count_++, task.position});
    }
  }
  for (int row = 0; row < rows_; ++row) {
    if (!parts_of_row_[row].empty()) merged_rows_.push_back(row);
  }
}

void AttentionPlan::run(const Variant& variant, Pool pool, const float* queries, float score_divisor,
                        const float* sinks, float* output) const {
  Attention job{heads_, pool, queries, score_divisor, sinks, output, nullptr};
  lay_out_scratch(Scope::loop, [&](Arena& arena) {
    job.parts = arena.take<float>(size_t(part_count_) * heads_.query * partial_size(heads_.dim));
  });
  parallel_for(tasks_.size(), [&](size_t index) {
    variant.attend(job, tasks_[index], index + 1 < tasks_.size() ? &tasks_[index + 1] : nullptr);
  });
  const int merged = merged_rows_.size();
  parallel_for((merged + kMergeRowsPerTask - 1) / kMergeRowsPerTask, [&](int task) {
    for (int at = task * kMergeRowsPerTask; at < std::min(merged, (task + 1) * kMergeRowsPerTask); ++at) {
      const auto& parts = parts_of_row_[merged_rows_[at]];
      variant.merge(job, merged_rows_[at], parts.data(), parts.size());
    }
  });
}

}  // namespace trunkline
