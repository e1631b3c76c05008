// The fetch's rows for a GEMM on FP8 tensor cores: each token's codes, with their blocks' scales
// folded into them, and one scale for the token. See description/folded_weights.hpp.
#pragma once

#include <cfloat>

#include "backends/cuda/table/dequantize.cuh"

namespace engram::cuda {

constexpr int kFoldedPieces = 3;  // of eight elements, that a thread holds until the scale is known

/// Of eight codes; NaN if one is. Without their signs, codes are in order.
__device__ __forceinline__ float largest_magnitude(uint2 codes) {
  const auto of_pairs = [](uint32_t four) {
    return __vmaxu2(four & 0x007F007F, four >> 8 & 0x007F007F);
  };
  const uint32_t two = __vmaxu2(of_pairs(codes.x), of_pairs(codes.y));
  return decode_e4m3_pair(max(two & 0xFF, two >> 16)).x;
}

/// The largest of a block's words. `shared` may be used again after the block's next barrier.
__device__ __forceinline__ uint32_t block_max(uint32_t word, uint32_t* shared) {
  word = __reduce_max_sync(kWholeWarp, word);
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = word;
  __syncthreads();
  return __reduce_max_sync(kWholeWarp, shared[threadIdx.x % (kRowThreads / kWarp)]);
}

/// The float32 exponent of the smallest power of two that brings a magnitude, given by its bits, to
/// 448 or less. That is 1.75 * 2^8, so a larger significand carries into the exponent.
__device__ __forceinline__ uint32_t exponent_for(uint32_t magnitude) {
  return max((magnitude + 0x1FFFFF) >> 23, 9U) - 8;
}

/// Where a row is, worked out once and not by each thread that reads it. Null for zeros.
struct alignas(16) RowPlace {
  const uint8_t* codes;
  const uint8_t* scales;
};

/// Writes `tokens` tokens of the call, from `first` on. `rows` is as for dequantize_block().
///
/// The scale comes from the values and not from the blocks' scales, since a block of zeros may have
/// any scale.
__device__ __forceinline__ void fold_tokens(const RowArgs& args, int heads, const int64_t* rows,
                                            int32_t first, int tokens, float* scales) {
  __shared__ RowPlace places[kMostRows];
  __shared__ uint32_t largest_of_warp[2][kRowThreads / kWarp];
  if (const int row = threadIdx.x; row < tokens * heads) {
    const RowBytes bytes = bytes_of_row(args, rows[row]);
    places[row] = rows[row] < 0 ? RowPlace{} : RowPlace{bytes.plane[kCodes], bytes.plane[kScales]};
  }
  const unsigned row_pieces = args.format.width / 8;
  const unsigned pieces = heads * row_pieces;
  unsigned head[kFoldedPieces];
  unsigned element[kFoldedPieces];
  unsigned block[kFoldedPieces];
#pragma unroll
  for (int j = 0; j < kFoldedPieces; ++j) {
    const unsigned piece = min(threadIdx.x + j * kRowThreads, pieces - 1);
    head[j] = piece / row_pieces;
    element[j] = piece % row_pieces * 8;
    block[j] = element[j] / args.format.group;
  }
  __syncthreads();

  // A token's loads are in flight while the one before it is written.
  uint2 next_codes[kFoldedPieces];
  uint32_t next_scales[kFoldedPieces];
  const auto read_token = [&](int t) {
#pragma unroll
    for (int j = 0; j < kFoldedPieces; ++j) {
      const RowPlace place = places[t * heads + head[j]];
      next_codes[j] = {};
      next_scales[j] = 0;
      if (place.codes == nullptr) continue;
      next_codes[j] = __ldcg(reinterpret_cast<const uint2*>(place.codes + element[j]));
      next_scales[j] = __ldcg(place.scales + block[j]);
    }
  };
  read_token(0);
  uint2* out = static_cast<uint2*>(args.out) + int64_t{first} * pieces + threadIdx.x;
#pragma unroll 1
  for (int t = 0; t < tokens; ++t, out += pieces) {
    uint2 codes[kFoldedPieces];
    float block_scales[kFoldedPieces];
    uint32_t largest = 0;  // as bits, in which NaN is larger than any number
#pragma unroll
    for (int j = 0; j < kFoldedPieces; ++j) {
      codes[j] = next_codes[j];
      block_scales[j] = to_float(E8M0{static_cast<uint8_t>(next_scales[j])});
      largest =
          max(largest, __float_as_uint(largest_magnitude(codes[j]) * block_scales[j]) & INT32_MAX);
    }
    if (t + 1 < tokens) read_token(t + 1);
    largest = block_max(largest, largest_of_warp[t % 2]);
    const bool finite = largest < __float_as_uint(INFINITY);
    const uint32_t exponent = finite ? exponent_for(largest) : 127;
    const float inverse = __uint_as_float((254 - exponent) << 23);
#pragma unroll
    for (int j = 0; j < kFoldedPieces; ++j) {
      // Only a block of zeros can have a factor that overflows.
      const uint2 folded =
          encode_e4m3(decode_e4m3(codes[j]) * fminf(block_scales[j] * inverse, FLT_MAX));
      if (threadIdx.x + j * kRowThreads < pieces) out[j * kRowThreads] = folded;
    }
    if (threadIdx.x == 0) {
      scales[first + t] = finite ? __uint_as_float(exponent << 23) * args.format.scale : NAN;
    }
  }
}

}  // namespace engram::cuda
