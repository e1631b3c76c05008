#pragma once

#include <algorithm>

#include "base/portable.hpp"
#include "base/progress.hpp"
#include "base/threads.hpp"

namespace engram {

/// Work that is long enough to show: runs it in pieces on all threads, and reports between rounds.
class Pieces {
 public:
  /// The work so far and in all is counted in bytes, of which an item has `item_bytes`.
  Pieces(Progress progress, int64_t item_bytes, int64_t done, int64_t total,
         int most_threads = kMaxWorkers)
      : progress_(progress),
        item_bytes_(item_bytes),
        done_(done),
        total_(total),
        threads_(std::min({default_threads(), most_threads, kMaxWorkers})) {}

  /// These two bound the memory that the workers' buffers take together.
  static constexpr int kMaxWorkers = 32;
  static constexpr int64_t kUsualValues = 1 << 18;  // in a piece of a table

  /// The items from one report to the next.
  int64_t round_of(int64_t piece) const { return piece * threads_ * 8; }

  /// Calls body(first, count, worker) over [0, size), `piece` items at a time.
  void run(int64_t size, int64_t piece, FunctionRef<void(int64_t, int64_t, int)> body) {
    for (int64_t at = 0; at < size;) {
      progress_.report(done_, total_);
      const int64_t round = std::min(size - at, round_of(piece));
      parallel_for(threads_, ceil_div(round, piece), [&](int64_t task, int worker) {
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
  int64_t done_;
  int64_t total_;
  int threads_;
};

}  // namespace engram
