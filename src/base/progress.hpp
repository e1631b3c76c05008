#pragma once

#include "base/error.hpp"

namespace engram {

/// A caller's progress callback, which may be absent.
struct Progress {
  engram_progress callback = nullptr;
  void* user = nullptr;

  /// Only on the thread that called the library. Throws if the caller asks to stop.
  void report(int64_t done, int64_t total) const {
    if (callback != nullptr && callback(user, done, total) != 0) {
      fail(ENGRAM_ERROR_INTERRUPTED, "interrupted at {} of {}", done, total);
    }
  }
};

}  // namespace engram
