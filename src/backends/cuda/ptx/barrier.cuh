// Hopper's mbarriers, and named barriers.
//
// An mbarrier is a word of shared memory. One of its phases completes when the expected threads
// have arrived and TMA has delivered the expected bytes.
#pragma once

#include "backends/cuda/ptx/ld_st.cuh"

namespace engram::cuda {

__device__ __forceinline__ void mbarrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals));
}

/// Makes this thread's writes to shared memory, such as a new mbarrier, visible to TMA.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Arrives, and makes the phase wait for `bytes` from TMA too.
__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint64_t* barrier, int32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

/// Arrives if `arrives`, predicated so that the warp does not diverge. The barrier is at a
/// cluster_address().
__device__ __forceinline__ void mbarrier_arrive_if(bool arrives, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
          "r"(barrier),
      "r"(uint32_t{arrives})
      : "memory");
}

/// Spins until the phase of that parity has completed. For a new barrier, parity 1 has.
__device__ __forceinline__ void mbarrier_wait(const uint64_t* barrier, uint32_t parity) {
  // NOLINTNEXTLINE(bugprone-infinite-loop): the instruction sets it
  for (uint32_t completed = 0; completed == 0;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(completed)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
  }
}

/// __syncthreads(), which is barrier 0, for only kThreads of a block. Some of them may only arrive.
template <int kThreads>
__device__ __forceinline__ void named_barrier_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void named_barrier_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

}  // namespace engram::cuda
