// The n-gram hash: mix = xor of token * multiplier; row = (mix mod size) + offset.
#pragma once

#include "base/portable.hpp"

namespace engram {

/// The row id of a token that passes through. It reads as zeros.
constexpr int64_t kNoRow = -1;

/// What a GPU gives for the rows of a sequence at fault. A lookup refuses it as out of range.
constexpr int64_t kBadRow = -2;

/// The most ids that a hash may give no rows.
constexpr int kMaxSkippedIds = 4;

/// A token that is missing or masked.
constexpr int64_t kNoToken = -1;

ENGRAM_HD uint64_t multiply_high(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return static_cast<uint64_t>((static_cast<__uint128_t>(a) * b) >> 64);
#endif
}

/// The rows of one head. The remainder costs a multiply where a division would be.
struct HeadRange {
  uint64_t size = 1;
  uint64_t reciprocal = ~uint64_t{0};  // floor((2^64 - 1) / size)
  int64_t offset = 0;

  /// `size` is positive.
  static ENGRAM_HD HeadRange of(int64_t size, int64_t offset) {
    return {static_cast<uint64_t>(size), ~uint64_t{0} / static_cast<uint64_t>(size), offset};
  }

  /// The remainder is never negative, and the sum wraps.
  ENGRAM_HD int64_t row(int64_t mix) const {
    // mix mod size = size - 1 - (~mix mod size), and ~mix is not negative where mix is.
    const auto x = static_cast<uint64_t>(mix < 0 ? ~mix : mix);
    uint64_t rest = x - multiply_high(x, reciprocal) * size;  // the quotient is at most 1 short
    if (rest >= size) rest -= size;
    return static_cast<int64_t>((mix < 0 ? size - 1 - rest : rest) + static_cast<uint64_t>(offset));
  }
};

/// Adds one token to a mix. The product wraps in the id type.
template <class Id>
ENGRAM_HD Id mix_token(Id mix, Id token, Id multiplier) {
  return mix ^ static_cast<Id>(static_cast<uint64_t>(token) * static_cast<uint64_t>(multiplier));
}

}  // namespace engram
