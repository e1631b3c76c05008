// Hopper's asynchronous tensor-core instruction, wgmma, which the four warps of a warpgroup issue
// together. It exists only in code built for sm_90a: neither Ampere nor Blackwell has it.
//
// The order is wgmma_fence(), some wgmmas, wgmma_commit(), and wgmma_wait() before their operands
// are overwritten or their accumulators read.
#pragma once

#include <type_traits>

#include "base/numbers.hpp"

namespace engram::cuda {

constexpr int kWarpgroup = 128;   // threads
constexpr int kWgmmaKBytes = 32;  // of each operand's row, in one instruction

/// The descriptor of a K-major operand in shared memory with the 128-byte swizzle: rows of 128
/// bytes, with chunk c (of 16 bytes) of row r at c ^ (r % 8). The first row is aligned to 1024
/// bytes, and `address` may point into that row.
__device__ __forceinline__ uint64_t smem_descriptor(uint32_t address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kStrideOffset = uint64_t{1024 / 16} << 32;  // from eight rows to the next
  constexpr uint64_t kLeadingOffset = 1 << 16;                   // unused with this swizzle
  return kSwizzle128 | kStrideOffset | kLeadingOffset | (address & 0x3FFFF) / 16;
}

/// Orders this thread's earlier use of registers before the wgmmas that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Makes a group of the wgmmas since the last commit.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the last kPending groups.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// No instruction: it keeps the compiler from moving a register's use in among the wgmmas, for
/// which the assembler would serialize them.
__device__ __forceinline__ void fence_operand(uint32_t& word) { asm volatile("" : "+r"(word)); }

template <int kCount>
__device__ __forceinline__ void fence_operand(float (&acc)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(acc[i]));
}

/// By a whole warpgroup: gives registers back until each thread has kRegisters.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Likewise takes them, once another warpgroup of the block has given enough back.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

#define ENGRAM_ACC4(i) "+f"(acc[i]), "+f"(acc[(i) + 1]), "+f"(acc[(i) + 2]), "+f"(acc[(i) + 3])
#define ENGRAM_ACC16(i) \
  ENGRAM_ACC4(i), ENGRAM_ACC4((i) + 4), ENGRAM_ACC4((i) + 8), ENGRAM_ACC4((i) + 12)

/// acc[64, 128] += A[64, K] * B[128, K] transposed, with both at shared addresses ("SS"). T is
/// Bf16, F16 or E4M3, and K is kWgmmaKBytes of it.
template <class T>
__device__ __forceinline__ void wgmma_m64n128_ss(float (&acc)[64], uint32_t a, uint32_t b) {
#define ENGRAM_WGMMA(kind, untransposed)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128" kind                                    \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20," \
               "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39," \
               "%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58," \
               "%59,%60,%61,%62,%63}, %64, %65, 1,1,1" untransposed ";"                       \
               : ENGRAM_ACC16(0), ENGRAM_ACC16(16), ENGRAM_ACC16(32), ENGRAM_ACC16(48)        \
               : "l"(smem_descriptor(a)), "l"(smem_descriptor(b)))
  if constexpr (std::is_same_v<T, Bf16>) {
    ENGRAM_WGMMA("k16.f32.bf16.bf16", ",0,0");
  } else if constexpr (std::is_same_v<T, F16>) {
    ENGRAM_WGMMA("k16.f32.f16.f16", ",0,0");
  } else {
    ENGRAM_WGMMA("k32.f32.e4m3.e4m3", "");
  }
#undef ENGRAM_WGMMA
}

/// acc[64, 64] += A[64, 16] * B[64, 16] transposed, with A in registers and B at a shared address
/// ("RS"). T is Bf16 or F16.
template <class T>
__device__ __forceinline__ void wgmma_m64n64_rs(float (&acc)[32], const uint32_t (&a)[4],
                                                uint32_t b) {
#define ENGRAM_WGMMA(type)                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                      \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,"   \
               "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1,1,1,0;" \
               : ENGRAM_ACC16(0), ENGRAM_ACC16(16)                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(smem_descriptor(b)))
  if constexpr (std::is_same_v<T, Bf16>) {
    ENGRAM_WGMMA("bf16");
  } else {
    ENGRAM_WGMMA("f16");
  }
#undef ENGRAM_WGMMA
}

#undef ENGRAM_ACC16
#undef ENGRAM_ACC4

}  // namespace engram::cuda
