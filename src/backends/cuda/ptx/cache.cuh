// L2 prefetches, cache hints, and loads that bypass L1.
#pragma once

#include "base/dtype.hpp"

namespace engram::cuda {

/// Into L2. That is where all writes meet, so it is allowed before pdl_wait() too.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A bulk prefetch into L2, of a multiple of 16 bytes at such an address. It needs TMA, so before
/// Hopper it does nothing.
__device__ __forceinline__ void prefetch_bytes(const void* start, int32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

/// The L2 cache hint for weights, so that they do not push the rest of the model out.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t hint;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(hint));
  return hint;
}

/// The L2 cache hint that changes nothing, for an instruction that has to be given one.
__device__ __forceinline__ uint64_t evict_normal() {
  uint64_t hint;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(hint));
  return hint;
}

/// 16 bytes of constant data that is read once: not kept in L1, and evicted first from L2, which
/// fetches the 256 bytes around them.
__device__ __forceinline__ uint4 load_streaming(const void* from) {
  uint4 bits;
  asm volatile(
      "ld.global.nc.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
      : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
      : "l"(from), "l"(evict_first()));
  return bits;
}

/// Invalidates L1, so that later plain loads get nothing older than what L2 has now. It takes a
/// round trip to L2.
__device__ __forceinline__ void empty_l1() { __threadfence(); }

/// A whole struct by ld.global.cg, which reads L2.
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

}  // namespace engram::cuda
