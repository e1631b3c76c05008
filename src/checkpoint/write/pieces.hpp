#pragma once

#include <algorithm>

#include "base/portable.hpp"
#include "base/progress.hpp"
#include "base/threads.hpp"

namespace engram {

/// Work that is long enough to show: runs it in pieces on all threads, and reports between rounds.
class Pieces {
 public:
  Pieces(Progress progress, int64_t items, int64_t item_bytes = 1)
      : progress_(progress), item_bytes_(item_bytes), total_(items * item_bytes) {}

  /// Bounds the memory that the workers' buffers take together.
  static constexpr int kMaxWorkers = 32;

  /// Calls body(first, count, worker) over [0, size), `piece` items at a time.
  void run(int64_t size, int64_t piece, FunctionRef<void(int64_t, int64_t, int)> body) {
    const int threads = std::min(default_threads(), kMaxWorkers);
    for (int64_t at = 0; at < size;) {
      progress_.report(done_, total_);
      const int64_t round = std::min(size - at, piece * threads * 8);
      parallel_for(threads, ceil_div(round, piece), [&](int64_t task, int worker) {
        body(at + task * piece, std::min(piece, round - task * piece), worker);
      });
      at += round;
      done_ += round * item_bytes_;
    }
    if (done_ == total_) progress_.report(done_, total_);
  }

 private:
  Progress progress_;
  int64_t item_bytes_;
  int64_t total_;
  int64_t done_ = 0;
};

}  // namespace engram
