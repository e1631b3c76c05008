// With few tokens the fetch kernel is a chain of dependent loads that leaves DRAM idle, and the
// GEMM after it is one read of its weights. So extra blocks of the fetch kernel prefetch the first
// weights into L2.
#pragma once

#include <cstdint>

namespace engram::cuda {

/// Reads of weights that overlap the fetch kernel are spread over about the time that it takes. In
/// one burst they would queue ahead of each of its loads, and cost it much of what they save.
constexpr int kL2PrefetchNanoseconds = 3500;

/// The start of each row of the weights, for the fetch kernel to prefetch. Addresses and sizes are
/// multiples of 16.
struct L2Prefetch {
  const uint8_t* data = nullptr;
  int64_t stride = 0;
  int32_t rows = 0;
  int32_t bytes = 0;        // of each row
  int32_t nanoseconds = 0;  // from the first row to the last
};

}  // namespace engram::cuda
