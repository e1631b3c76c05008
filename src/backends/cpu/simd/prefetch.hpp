#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace engram::cpu {

constexpr int64_t kCacheLine = 64;

/// Starts to read a line into the second-level cache, which has room for more reads in flight than
/// the first.
inline void prefetch_line(const void* address) { __builtin_prefetch(address, 0, 2); }

/// Starts to take lines out of other cores' caches, all at once. Stores would take one at a time.
inline void prefetch_to_write(const void* first, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine) {
    const uint8_t* line = static_cast<const uint8_t*>(first) + i;
#ifdef __x86_64__
    // The built-in only reads, unless the whole build is for newer processors. Older ones skip
    // this.
    asm volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

/// `bytes` is positive. Of a long row, the hardware reads the rest ahead by itself.
inline void prefetch_row(const void* first, int64_t bytes) {
  const auto* from = static_cast<const uint8_t*>(first);
  const int64_t last = std::min(bytes, 16 * kCacheLine) - 1;
  for (int64_t i = 0; i < last; i += kCacheLine) prefetch_line(from + i);
  prefetch_line(from + last);
}

/// Calls finish(i, start(i)) for each i, with the starts some way ahead. A random row is a miss in
/// every cache and in the TLB, so many have to be on their way at any time. The starts come in
/// batches: a prefetch waits for its page's translation, and only those that are close together in
/// the program wait at the same time.
template <class Start, class Finish>
void read_ahead(int64_t begin, int64_t end, const Start& start, const Finish& finish) {
  constexpr int64_t kBatch = 16;
  std::array<decltype(start(begin)), 2 * kBatch> started;
  for (int64_t first = begin - kBatch; first < end; first += kBatch) {
    const int64_t next = first + kBatch;
    for (int64_t i = next; i < std::min(next + kBatch, end); ++i) {
      started[i % started.size()] = start(i);
    }
    for (int64_t i = std::max(first, begin); i < std::min(next, end); ++i) {
      finish(i, started[i % started.size()]);
    }
  }
}

}  // namespace engram::cpu
