// Hopper's Tensor Memory Accelerator (TMA): one thread asks for a tile of a matrix, which a tensor
// map describes, and it arrives in shared memory with no thread's help.
#pragma once

#include <cuda.h>

#include "backends/cuda/ptx/ld_st.cuh"

namespace engram::cuda {

__device__ __forceinline__ void tma_prefetch_descriptor(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/// Starts loading the tile at (column, row) to the shared address `to`. Its bytes count towards the
/// mbarrier's phase.
__device__ __forceinline__ void tma_load_2d(uint32_t to, const CUtensorMap* map, int32_t column,
                                            int32_t row, uint64_t* barrier, uint64_t cache_hint) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)), "l"(cache_hint)
      : "memory");
}

/// Likewise into both blocks of a cluster of two, at the same places in each.
__device__ __forceinline__ void tma_multicast_2d(uint32_t to, const CUtensorMap* map,
                                                 int32_t column, int32_t row, uint64_t* barrier,
                                                 uint64_t cache_hint) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)), "h"(uint16_t{0b11}),
      "l"(cache_hint)
      : "memory");
}

}  // namespace engram::cuda
