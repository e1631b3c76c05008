// What the families' ways of deriving hash constants have in common.
#pragma once

#include "description/layer.hpp"

namespace engram {

struct SplitMix64 {
  uint64_t state;

  uint64_t operator()() {
    uint64_t x = state += 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }
};

/// The sizes of a layer's heads: the primes from `base` on, after those of `position` earlier
/// layers.
std::vector<int64_t> prime_head_sizes(int64_t base, int64_t position, int32_t heads);

/// Heads that follow each other from row 0.
std::vector<int64_t> packed_head_offsets(const std::vector<int64_t>& sizes);

/// Multipliers are 2r + 1 with r below this, so that no product with a token overflows.
uint64_t multiplier_bound(int64_t vocab_size);

/// The row after the heads' last. Sizes and offsets may be anything.
int64_t rows_needed(const HashDescription& hash);

}  // namespace engram
