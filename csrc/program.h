// A recorded forward pass: kernel calls on handles, replayed for a step of any size with no Python in between.
//
// Widths and dtypes are checked in kernels/cpu/ when a call is recorded. Only the number of rows and the indices
// change from step to step, so each handle notes its range when it is filled, and a call compares one number.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "api.h"

namespace trunkline {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Activations, [rows, width]. The call that writes a buffer sets its rows.
struct Buffer {
  int width;
  int rows = 0;
  float* data = nullptr;  // a tensor's memory, or else `owned`
  std::unique_ptr<float, decltype(&free)> owned{nullptr, free};
  size_t capacity = 0;

  float* row(size_t index) const { return data + index * width; }

  float* resize(int new_rows) {
    rows = new_rows;
    if (const size_t bytes = size_t(rows) * width * sizeof(float); !owned || bytes > capacity) {
      capacity = bytes / 64 * 64 + 64;
      owned.reset(static_cast<float*>(aligned_alloc(64, capacity)));
      if (!owned) throw std::bad_alloc();
    }
    return data = owned.get();
  }
};

// Token ids, positions, slots or row numbers.
struct Indices {
  std::vector<int32_t> values;
  int32_t least = 0, most = -1;

  int size() const { return values.size(); }
  bool within(int64_t limit) const { return least >= 0 && most < limit; }

  void fill(const int32_t* from, int count) {
    values.assign(from, from + count);
    least = count ? *std::min_element(from, from + count) : 0;
    most = count ? *std::max_element(from, from + count) : -1;
  }
};

// A step's state updates, in chains that may run at once.
struct StateUpdatePlan {
  std::vector<StateUpdate> updates;
  std::vector<int32_t> chain_starts{0};  // and then the last chain's end
  int end_row = 0, highest_slot = -1;

  void add_chain(const std::vector<StateUpdate>& chain) {
    for (const StateUpdate& update : chain) {
      require(update.first_row >= 0 && update.rows > 0 && (update.source >= 0 || !update.position),
              "a state update is out of range");
      end_row = std::max(end_row, update.first_row + update.rows);
      highest_slot = std::max({highest_slot, update.position ? update.source : 0, update.target});
      updates.push_back(update);
    }
    chain_starts.push_back(updates.size());
  }

  Recurrence over(const States& states, int rows) const {
    require(end_row <= rows && highest_slot < states.slots, "a state update is out of range");
    return {updates.data(), chain_starts.data(), int(chain_starts.size()) - 1, states};
  }
};

struct Program {
  const Variant* variant;
  std::vector<std::function<void()>> calls;

  void run() const {
    for (const auto& call : calls) call();
  }
};

}  // namespace trunkline
