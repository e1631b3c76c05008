// The four sums that one stream's gate needs, from each thread's share to the whole block's.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/common/pack.cuh"
#include "base/gate.hpp"

namespace engram::cuda {

/// Shared memory for one reduction. It may be used again after the block's next barrier.
struct WarpSums {
  float at[kWarp * 4];
};

struct Sums {
  GateSums gate{};
  float value_squares = 0;

  template <int kSize>
  __device__ void add(const Floats<kSize>& key, const Floats<kSize>& query,
                      const Floats<kSize>& value, const Floats<kSize>& weight) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      gate.key_squares += key[i] * key[i];
      gate.query_squares += query[i] * query[i];
      gate.products += key[i] * weight[i] * query[i];
      value_squares += value[i] * value[i];
    }
  }

  /// Every thread of a one-dimensional block of whole warps calls this, and gets the same result.
  __device__ Sums over_block(WarpSums& shared) const {
    const int lane = threadIdx.x % kWarp;
    // Lanes trade halves of what they hold until lane l has only sum l % 4: 6 shuffles, not 20.
    const auto trade = [&](float low, float high, int bit) {
      return (lane & bit ? high : low) + __shfl_xor_sync(kWholeWarp, lane & bit ? low : high, bit);
    };
    const auto over_lanes = [](float sum) {
      for (int bit = 4; bit < kWarp; bit *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
      return sum;
    };
    const float mine = over_lanes(trade(trade(gate.key_squares, gate.query_squares, 1),
                                        trade(gate.products, value_squares, 1), 2));
    if (lane < 4) shared.at[threadIdx.x / kWarp * 4 + lane] = mine;
    __syncthreads();

    float total = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned entry = i * kWarp + lane;
      if (entry < blockDim.x / kWarp * 4) total += shared.at[entry];
    }
    total = over_lanes(total);
    const auto sum = [&](int which) { return __shfl_sync(kWholeWarp, total, which); };
    return {{sum(0), sum(1), sum(2)}, sum(3)};
  }
};

/// silu() in five instructions, within a few ulp. It runs once for every element of the output.
__device__ __forceinline__ float quick_silu(float x) {
  float exponential;
  float reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(x * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0F + exponential));
  return __fmul_rn(x, reciprocal);
}

}  // namespace engram::cuda
