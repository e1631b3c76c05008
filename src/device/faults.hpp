#pragma once

#include <atomic>
#include <exception>

#include "device/backend.hpp"

namespace engram {

/// Throws the fault, if it is one, as ENGRAM_ERROR_VALUE.
void throw_if(const Fault& fault);

/// What went wrong after its call had returned: a bad value that a kernel met, or a queued read
/// that failed. Each is thrown once, by a later call on the same object. Any thread may use it.
class Faults {
 public:
  /// `flag` is null on the host.
  explicit Faults(std::unique_ptr<FaultFlag> flag) : flag_(std::move(flag)) {}

  /// What kernels are given; absent on the host.
  Address address() const { return flag_ ? flag_->address() : Address{}; }

  /// Keeps the error of a queued read, unless an earlier one is still here.
  void defer(std::exception_ptr error);

  void note_call() {
    if (flag_) flag_->note_call();
  }

  /// Throws what the host can see by now. It never waits.
  void poll();

  /// Waits for the queue first.
  void check(Queue queue);

 private:
  void throw_deferred();

  std::unique_ptr<FaultFlag> flag_;
  std::atomic<bool> has_error_ = false;
  std::exception_ptr error_;  // under brief_lock
};

}  // namespace engram
