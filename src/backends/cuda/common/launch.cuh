// What every kernel's file needs: its launch, the shapes of grids, and the wrappers for
// programmatic dependent launch. ptx/pdl.cuh has the rules that a kernel must keep for that.
#pragma once

#include <algorithm>

#include "backends/cuda/common/launch.hpp"
#include "backends/cuda/ptx/cache.cuh"
#include "backends/cuda/ptx/ld_st.cuh"
#include "backends/cuda/ptx/pdl.cuh"

namespace engram::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;

template <class Args>
void launch(void (*kernel)(Args), const Grid& grid, const Stream& stream, const Args& args) {
  launch_kernel(reinterpret_cast<const void*>(kernel), grid, stream,
                std::as_bytes(std::span(&args, 1)));
}

/// For a kernel that loops with for_each_item.
inline Grid grid_over(int64_t items, const Stream& stream) {
  constexpr int kThreads = 256;
  return {unsigned(clamp(ceil_div(items, kThreads), 1, 64 * stream.multiprocessors)), kThreads};
}

template <class Body>
__device__ __forceinline__ void for_each_item(int64_t items, const Body& body) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < items; i += step) body(i);
}

/// Whole warps that cover `items` in equal rounds of at most `most` threads.
inline unsigned threads_for(int64_t items, int most) {
  return round_up(ceil_div(items, ceil_div(items, most)), kWarp);
}

}  // namespace engram::cuda
