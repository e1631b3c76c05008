// How an epilogue gets from wgmma's scattered pairs to 16 bytes for each thread, and back.
#pragma once

#include "backends/cuda/common/launch.cuh"

namespace engram::cuda {

/// Each of four neighbouring lanes has one word of four pieces of 16 bytes.
/// Afterwards lane i has all of piece i, and can store it at once.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t got = __shfl_xor_sync(kWholeWarp, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i];
      words[i + bit] = upper ? words[i + bit] : got;
    }
  }
}

}  // namespace engram::cuda
