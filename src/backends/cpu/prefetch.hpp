#pragma once

#include <cstdint>

namespace engram::cpu {

constexpr int64_t kCacheLine = 64;

/// Starts to read a line into the second-level cache, which has room for more reads in flight than
/// the first.
inline void prefetch_line(const void* address) { __builtin_prefetch(address, 0, 2); }

/// `bytes` is positive.
inline void prefetch_bytes(const void* first, int64_t bytes) {
  const auto* from = static_cast<const uint8_t*>(first);
  for (int64_t i = 0; i < bytes - 1; i += kCacheLine) prefetch_line(from + i);
  prefetch_line(from + bytes - 1);
}

}  // namespace engram::cpu
