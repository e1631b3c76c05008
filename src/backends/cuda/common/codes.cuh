// Eight FP8 or FP4 codes at a time. The results are those of base/numbers.hpp, NaN included.
#pragma once

#include "backends/cuda/common/pack.cuh"

namespace engram::cuda {

/// The two e4m3 codes in the low bytes of `codes`.
__device__ __forceinline__ float2 decode_e4m3_pair(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(codes)));
  return unpack_pair<F16>(halves);
#else
  // A code's fields, moved into a float16, are its value over 256. Only the NaN code carries into
  // bit 14 when its last place is raised, and that bit then completes a float16 NaN.
  const uint32_t spread = __byte_perm(codes, 0, 0x1404);
  const uint32_t magnitudes = (spread >> 1) & 0x3F803F80;
  const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
  const float2 pair = unpack_pair<F16>((spread & 0x80008000) | magnitudes | nans);
  return {pair.x * 256.0F, pair.y * 256.0F};
#endif
}

__device__ __forceinline__ Floats<8> decode_e4m3(uint2 codes) {
  Floats<8> x;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = decode_e4m3_pair((i < 2 ? codes.x : codes.y) >> (i % 2 * 16));
    x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
  }
  return x;
}

/// A code's fields, moved into a float16, are its value over 2^14. Codes i and i + 4 go together.
__device__ __forceinline__ Floats<8> decode_e2m1(uint32_t codes) {
  Floats<8> x;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t two = codes >> (4 * i);
    const float2 pair = unpack_pair<F16>((two & 0x00080008) << 12 | (two & 0x00070007) << 9);
    x[i] = pair.x * 16384.0F, x[i + 4] = pair.y * 16384.0F;
  }
  return x;
}

/// Saturates. Only for code built for Ada or later; see Device::multiplies_fp8.
__device__ __forceinline__ uint2 encode_e4m3(const Floats<8>& x) {
  uint16_t pairs[4] = {};
#if __CUDA_ARCH__ >= 890
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pairs[i])
        : "f"(x[2 * i + 1]), "f"(x[2 * i]));
  }
#endif
  return {pairs[0] | uint32_t{pairs[1]} << 16, pairs[2] | uint32_t{pairs[3]} << 16};
}

}  // namespace engram::cuda
