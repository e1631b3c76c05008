#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "system/interrupt.hpp"

namespace engram::cli {

/// Shows long work on standard error if that is a terminal, and lets Ctrl-C stop it cleanly.
class Progress {
 public:
  explicit Progress(std::string task);
  ~Progress();

  /// An engram_progress, whose `user` is a Progress.
  static int report(void* user, int64_t done, int64_t total);

 private:
  using Clock = std::chrono::steady_clock;

  void show(int64_t done, int64_t total);

  std::string task_;
  Interruptible interruptible_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_;
  bool shown_ = false;
};

}  // namespace engram::cli
