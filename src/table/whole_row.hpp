// Rows with their planes side by side, as the cache and the copies from a mapping have them.
#pragma once

#include "formats/rows.hpp"

namespace engram {

/// A row of a call: which one it is, and where in the call's rows it goes.
struct WantedRow {
  int64_t id;
  int64_t index;
};

/// Converts between a row in one piece and a row of a view that this part allocated.
class WholeRow {
 public:
  explicit WholeRow(const RowFormat& format) {
    for (; planes_ < kPlanes && plane_bytes(format, planes_) > 0; ++planes_) {
      bytes_ += sizes_[planes_] = plane_bytes(format, planes_);
    }
  }

  int planes() const { return planes_; }
  int64_t bytes() const { return bytes_; }
  int64_t bytes(int plane) const { return sizes_[plane]; }

  void join(uint8_t* to, const RowBytes& from) const {
    for (int p = 0; p < planes_; to += sizes_[p++]) memcpy(to, from.plane[p], sizes_[p]);
  }

  void split(const RowBytes& to, const uint8_t* from) const {
    for (int p = 0; p < planes_; from += sizes_[p++]) {
      memcpy(const_cast<uint8_t*>(to.plane[p]), from, sizes_[p]);
    }
  }

 private:
  int planes_ = 0;
  int64_t bytes_ = 0;
  std::array<int64_t, kPlanes> sizes_{};
};

/// Starts to load each cache line of these bytes. It never faults, whatever the address.
inline void prefetch_bytes(const uint8_t* first, int64_t bytes) {
  asm volatile("");  // GCC drops the calls of a function that does nothing but prefetch
  constexpr int64_t kCacheLine = 64;
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(first + at, 0, 2);
  __builtin_prefetch(first + bytes - 1, 0, 2);
}

/// Starts to take a cache line from the core that last wrote it. On x86 the built-in would only
/// read it, and leave the wait to the write.
inline void prefetch_line_to_write(const void* address) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace engram
