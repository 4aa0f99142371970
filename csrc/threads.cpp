#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace trunkline {
namespace {

// Longer than the gap between two steps, so that workers sleep only when the engine does.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr size_t kReadAheadBytes = 384 << 10;  // which a core's L2 cache can keep

// Spins until `done`, offering the core to other processes as it goes. False if `time` passes first.
template <class Done, class Duration>
bool spin_until(Done done, Duration time) {
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    for (int turn = 0; turn < 64; ++turn) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    if (std::chrono::steady_clock::now() - start > time) return false;
    std::this_thread::yield();
  }
}

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : shares_(threads) {
    for (int index = 1; index < threads; ++index) workers_.emplace_back([this, index] { serve(index); });
  }

  ~ThreadPool() {
    stopping_ = true;
    announce();
    for (auto& worker : workers_) worker.join();
  }

  int size() const { return static_cast<int>(shares_.size()); }

  void run(int count, void (*task)(const void*, int), const void* context, Streams next) {
    next_ = next;
    task_ = task;
    context_ = context;
    for (int64_t index = 0; index < size(); ++index) {
      shares_[index].next.store(count * index / size(), std::memory_order_relaxed);
      shares_[index].end = count * (index + 1) / size();
    }
    open_ = true;
    announce();
    work(0);
    open_ = false;
    while (!spin_until([this] { return inside_ == 0; }, kSpinTime)) {}
  }

 private:
  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  void announce() {
    ++generation_;
    if (sleepers_ > 0) {
      std::lock_guard lock(mutex_);
      wake_.notify_all();
    }
  }

  void work(int self) {
    for (int offset = 0; offset < size(); ++offset) {
      Share& share = shares_[(self + offset) % size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) task_(context_, index);
      }
    }
  }

  // Decoding is bound by memory, which would otherwise idle while one thread runs the small kernels between two matmuls.
  template <class Done> void read_ahead(Streams next, int self, Done done) const {
    if (!next.count) return;
    const char* const share = next.start + next.bytes / size() * self;
    const size_t bytes = std::min(next.bytes / size(), kReadAheadBytes / next.count);
    for (size_t at = 0; at < bytes && !done(); at += 64) {
      for (int stream = 0; stream < next.count; ++stream) __builtin_prefetch(share + stream * next.bytes + at, 0, 2);
    }
  }

  void serve(int self) {
    uint64_t seen = 0;
    const auto announced = [&] { return generation_ != seen; };
    for (;;) {
      if (!spin_until(announced, kSpinTime)) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, announced);
        --sleepers_;
      }
      seen = generation_;
      if (stopping_) return;
      // Entering before looking means that `run` either waits for this worker or has shut it out.
      ++inside_;
      Streams next{};
      if (open_) {
        next = next_;
        work(self);
      }
      --inside_;
      read_ahead(next, self, announced);
    }
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  void (*task_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
  Streams next_{};
  std::atomic<uint64_t> generation_{0};
  std::atomic<bool> open_{false}, stopping_{false};
  std::atomic<int> inside_{0}, sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Never destroyed: at exit, or after a fork, there may be no workers left to join.
ThreadPool* pool = new ThreadPool(1);

}  // namespace

void set_threads(int count) {
  if (count == pool->size()) return;
  delete pool;
  pool = new ThreadPool(count);
}

int thread_count() { return pool->size(); }

void run_tasks(int count, void (*task)(const void*, int), const void* context, Streams next) {
  if (count > 1 && pool->size() > 1) return pool->run(count, task, context, next);
  for (int index = 0; index < count; ++index) task(context, index);
}

char* scratch(size_t bytes, Scope scope) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> scopes[2];
  std::vector<Line>& lines = scopes[static_cast<int>(scope)];
  if (lines.size() * sizeof(Line) <= bytes) lines = std::vector<Line>(bytes / sizeof(Line) + 1);
  return lines.data()->bytes;
}

}  // namespace trunkline
