// Fetches the next block of keys and values while this one is computed.
#pragma once

#include "simd.h"

namespace trunkline {
namespace {

// Every inner loop calls `advance`, since a core drops prefetches that come in a burst. A key goes with its value,
// since memory serves two streams faster than one.
class Prefetcher {
 public:
  Prefetcher(const Pool& pool, size_t row_bytes) : pool_(pool), row_bytes_(row_bytes) {}

  void aim(int head, const int32_t* slots, int count) {
    keys_ = pool_.keys + head * pool_.slots * row_bytes_;
    values_ = pool_.values + head * pool_.slots * row_bytes_;
    slot_ = slots, end_ = slots + count, offset_ = 0;
  }

  INLINE void advance() {
    if (slot_ == end_) return;
    const int64_t start = *slot_ * row_bytes_ + offset_;
    UNROLL for (int line = 0; line < kStepBytes; line += 64) {
      __builtin_prefetch(keys_ + start + line, 0, 2);
      __builtin_prefetch(values_ + start + line, 0, 2);
    }
    // An int8 row's scale gets no step of its own, since it mostly shares a line with what is fetched.
    if ((offset_ += kStepBytes) >= row_bytes_ - kScaleBytes) offset_ = 0, ++slot_;
  }

  // A hot loop works on a copy, which stays in registers.
  INLINE void continue_from(const Prefetcher& copy) { slot_ = copy.slot_, offset_ = copy.offset_; }

 private:
  static constexpr int kStepBytes = 128;

  const Pool& pool_;
  const int64_t row_bytes_;
  const char *keys_, *values_;
  const int32_t *slot_ = nullptr, *end_ = nullptr;
  int64_t offset_;
};

}  // namespace
}  // namespace trunkline
