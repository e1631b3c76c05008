// With few tokens the fetch is a chain of dependent loads that leaves the memory idle, and the
// projection is a read of its weights. So the first weights are read during the fetch.
#pragma once

#include <cstdint>

namespace engram::cuda {

/// Those reads are spread over about the time that the fetch takes. In one burst they would stand
/// in front of each of its loads, and cost it much of what they save.
constexpr int kL2PrefetchNanoseconds = 3500;

/// The start of each row of the weights, for the fetch to bring into L2 before the projection has
/// started. Addresses and sizes are multiples of 16.
struct L2Prefetch {
  const uint8_t* data = nullptr;
  int64_t stride = 0;
  int32_t rows = 0;
  int32_t bytes = 0;
  int32_t nanoseconds = 0;  // from the first row to the last
};

}  // namespace engram::cuda
