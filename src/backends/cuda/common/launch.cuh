// What every kernel's file needs: its launch, the shapes of grids, and the wrappers for
// programmatic dependent launch. ptx/pdl.cuh has the rules that a kernel must keep for that.
#pragma once

#include <algorithm>

#include "backends/cuda/common/stream.hpp"
#include "backends/cuda/ptx/cache.cuh"
#include "backends/cuda/ptx/ld_st.cuh"
#include "backends/cuda/ptx/pdl.cuh"

namespace engram::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  // A multiprocessor divides its memory between L1 and shared memory only while it is idle. With
  // this, a later kernel that needs nearly all of it can start beside this one.
  bool max_shared_carveout = false;
};

template <class Args>
void launch(void (*kernel)(Args), const Grid& grid, const Stream& stream, const Args& args) {
  if (grid.shared_bytes > 0) {
    // Always the same limit, so that threads that launch with different sizes do not race.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               stream.shared_bytes),
          "giving a kernel its shared memory");
  }
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributePreferredSharedMemoryCarveout}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  const unsigned count = stream.overlaps ? 1 + grid.max_shared_carveout : 0;
  const cudaLaunchConfig_t config{grid.blocks,   grid.threads, size_t(grid.shared_bytes),
                                  stream.handle, attributes,   count};
  check(cudaLaunchKernelEx(&config, kernel, args), "launching a kernel");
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
