// Hopper's thread block clusters: blocks that run at the same time on neighbouring multiprocessors,
// and reach each other's shared memory. A block that is launched alone is a cluster of one.
#pragma once

#include "backends/cuda/ptx/ld_st.cuh"

namespace engram::cuda {

__device__ __forceinline__ uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// The same place as `local` in the shared memory of the block of that rank.
__device__ __forceinline__ uint32_t cluster_address(const void* local, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(local)), "r"(rank));
  return address;
}

/// By every thread of the cluster. Afterwards all of its blocks can use each other's new mbarriers.
__device__ __forceinline__ void cluster_sync_barriers() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

}  // namespace engram::cuda
