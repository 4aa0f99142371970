// The order in which attention adds things up. It depends on the keys' positions alone, so a query gets the same bits
// however its keys are divided between steps, reads and threads.
//
// Keys fall into blocks at fixed positions, and a query's result for each block is computed from nothing else.
// Results are then merged as a binary tree: block 0 with 1, 2 with 3, those two pairs, and so on. Any subtree can
// be a task.
#pragma once

namespace trunkline {
namespace {

constexpr int kBlockKeys = 128;
constexpr int kEndPosition = 1 << 30;  // past every key

// How late the results on either side of a position are merged.
constexpr int height_of(int position) { return position & -position; }

// The results that wait to be merged, as a stack, while they arrive from left to right.
class MergeOrder {
 public:
  static constexpr int kMostDepth = 33;

  int depth() const { return depth_; }

  // Adds the result for the keys from `start`, and returns how many times to merge the top two before the one from
  // `next` is added. After the last result, `next` is kEndPosition.
  int push(int start, int next) {
    starts_[depth_++] = start;
    const int pushed = depth_;
    while (depth_ > 1 && height_of(starts_[depth_ - 1]) <= height_of(next)) --depth_;
    return pushed - depth_;
  }

 private:
  int starts_[kMostDepth];
  int depth_ = 0;
};

}  // namespace
}  // namespace trunkline
