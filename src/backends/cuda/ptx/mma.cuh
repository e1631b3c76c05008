// A warp's tensor-core instruction, mma.sync, which every supported GPU has.
#pragma once

#include <type_traits>

#include "base/numbers.hpp"

namespace engram::cuda {

/// acc[16, 8] += A[16, 16] * B[16, 8], for T of Bf16 or F16. Each word is a pair of elements.
template <class T>
__device__ __forceinline__ void mma_m16n8k16(float (&acc)[4], uint4 a, uint2 b) {
#define ENGRAM_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])     \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, Bf16>) {
    ENGRAM_MMA("bf16");
  } else {
    ENGRAM_MMA("f16");
  }
#undef ENGRAM_MMA
}

/// Transposes an 8 by 8 matrix of 16-bit elements, of which each four lanes have a row.
__device__ __forceinline__ uint32_t movmatrix_transposed(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace engram::cuda
