#pragma once

#include <memory>

namespace engram {

/// Runs one task at a time on a thread of its own, which starts with the first. Its methods are
/// called by one thread at a time. The destructor waits for the task.
class Background {
 public:
  Background();
  ~Background();
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;

  /// The task before has been joined.
  void start(void (*task)(void*), void* context);

  /// Waits for the task, and throws what that threw. False if it was started before a fork, and so
  /// does not run in this process.
  bool join();

 private:
  class Thread;

  void forget_foreign_thread();

  std::unique_ptr<Thread> thread_;
};

}  // namespace engram
