#pragma once

#include <cstdint>
#include <vector>

namespace engram {

/// numpy.random.default_rng(seed).integers(0, bound, count), for a bound above 2^32.
std::vector<uint64_t> numpy_integers(uint32_t seed, uint64_t bound, int count);

}  // namespace engram
