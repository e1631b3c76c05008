// Hopper's matrix product, which four warps start together and which then runs on its own. These
// instructions exist only in code built for sm_90a.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/gemm/tensor_map.hpp"

namespace engram::cuda {

constexpr int kWarpgroup = 4 * kWarp;

/// Operands for 16 of a product's sums.
#define ENGRAM_FOUR(sums, i) \
  "+f"((sums)[i]), "+f"((sums)[(i) + 1]), "+f"((sums)[(i) + 2]), "+f"((sums)[(i) + 3])
#define ENGRAM_SIXTEEN(sums, i)                                                 \
  ENGRAM_FOUR(sums, i), ENGRAM_FOUR(sums, (i) + 4), ENGRAM_FOUR(sums, (i) + 8), \
      ENGRAM_FOUR(sums, (i) + 12)

/// A factor whose rows are lines, with piece p of row r at p ^ (r % 8). Its first row is aligned to
/// eight lines, and `address` may point into that row.
__device__ __forceinline__ uint64_t swizzled_factor(uint32_t address) {
  return uint64_t{1} << 62 | uint64_t{8 * kLineBytes / 16} << 32 | 1 << 16 |
         (address & 0x3FFFF) / 16;
}

__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the last kRunning groups that were ended.
template <int kRunning>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
}

/// Keeps the compiler from moving a use of the sums in among the products.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i]));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroups = true;
#else
constexpr bool kHasWarpgroups = false;
#endif

/// For __launch_bounds__. A bound of 1 tells the host that the driver loaded a kernel's empty form.
constexpr int if_warpgroups(int threads) { return kHasWarpgroups ? threads : 1; }

template <class Args>
bool has_warpgroups(void (*kernel)(Args)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  return attributes.maxThreadsPerBlock > 1;
}

}  // namespace engram::cuda
