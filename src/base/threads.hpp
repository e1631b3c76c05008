// The process's one pool of CPU threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>

#include "base/function_ref.hpp"

namespace engram {

constexpr int kMaxThreads = 1024;

/// The count that set_default_threads gave, or else as many as the process may use.
int default_threads();

/// 0 restores the default.
void set_default_threads(int threads);

/// Throws unless `threads` is from 0 to kMaxThreads.
void expect_thread_count(int threads);

/// Runs body(task, worker) for every task, on up to `threads` threads, the caller's among them.
/// Tasks are handed out in order. `worker` is below `threads`, and no two running tasks of this
/// call share it. Any number of threads may call at once, also from inside a task. The first
/// exception ends the handing out and is thrown here.
void parallel_for(int threads, int64_t tasks, FunctionRef<void(int64_t, int)> body);

/// Runs body(begin, end) over [0, count), in pieces of at least `grain` items.
void parallel_ranges(int threads, int64_t count, int64_t grain,
                     FunctionRef<void(int64_t, int64_t)> body);

/// Work that one of the pool's threads does while the caller goes on. Tasks begin in order. One
/// thread at a time calls its methods, and each start() is followed by join() or cancel().
class Task {
 public:
  /// The pool grows to `threads`, so that the body finds its helpers.
  void start(void (*body)(void*), void* context, int threads);

  /// Waits for the body, or runs it here if no thread has begun it, and throws what it threw. False
  /// if it was started before a fork, and so does not run in this process.
  bool join();

  /// Afterwards the body has ended, or will never begin.
  void cancel() noexcept;

 private:
  friend class Pool;

  void run() noexcept;

  void (*body_)(void*) = nullptr;
  void* context_ = nullptr;
  std::exception_ptr error_;
  uint32_t generation_ = 0;
  std::atomic<bool> running_ = false;  // or queued
};

}  // namespace engram
