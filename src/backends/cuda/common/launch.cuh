// Dependent launches. From Hopper on, a kernel starts while the one before it still runs, which
// hides its launch and lets it load constants early.
//
// Every block of every kernel calls pdl_wait() before it ends, and only that lets the next
// kernel start. So before that call a kernel may read what was written two launches ago or earlier,
// but only past L1, which is not promised to have dropped older bytes. It may write only what the
// launch before it does not touch.
#pragma once

#include <algorithm>

#include "backends/cuda/common/stream.hpp"

namespace engram::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;

__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Allowed at any time: L2 is where all writes meet.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Likewise, for a multiple of 16 bytes at such an address. Before Hopper it does nothing.
__device__ __forceinline__ void prefetch_bytes(const void* start, int32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The cache policy for weights, so that they do not push the rest of the model out of L2.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// Later plain loads then get nothing older than what L2 has now. It takes a trip to L2.
__device__ __forceinline__ void empty_l1() { __threadfence(); }

template <class T>
__device__ __forceinline__ T read_past_l1(const T* from) {
  static_assert(alignof(T) == sizeof(uint4));
  uint4 pieces[sizeof(T) / sizeof(uint4)];
#pragma unroll
  for (unsigned i = 0; i < sizeof(T) / sizeof(uint4); ++i) {
    pieces[i] = __ldcg(reinterpret_cast<const uint4*>(from) + i);
  }
  return load<T>(pieces);
}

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
  cudaLaunchAttribute wishes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                  {cudaLaunchAttributePreferredSharedMemoryCarveout}};
  wishes[0].val.programmaticStreamSerializationAllowed = 1;
  wishes[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  const unsigned count = stream.overlaps ? 1 + grid.max_shared_carveout : 0;
  const cudaLaunchConfig_t config{grid.blocks,   grid.threads, size_t(grid.shared_bytes),
                                  stream.handle, wishes,       count};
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
