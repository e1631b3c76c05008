// The GEMM on AVX-512 BF16's dot products: a micro-kernel of up to 12 tokens by 32 outputs.
#ifdef __x86_64__
#include <immintrin.h>

#include "backends/cpu/gemm/bf16_macro_kernel.hpp"

namespace engram::cpu {
namespace {

constexpr int kMr = 12;

// A micro-panel of B is a third of L1; A and C pass through the rest.
constexpr int64_t kKcSteps = 8;

// Every loop over the accumulators is unrolled early, or GCC would keep a copy of them in memory.
template <int kTokens>
ENGRAM_AVX512_BF16 void micro_kernel(const MicroPanel& b, const Bf16* inputs, float* sums,
                                     Prefetcher& prefetcher) {
  __m512 acc[kTokens][2];
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
    acc[t][0] = b.accumulate ? _mm512_load_ps(sums + t * kSumsStride) : _mm512_setzero_ps();
    acc[t][1] = b.accumulate ? _mm512_load_ps(sums + t * kSumsStride + 16) : _mm512_setzero_ps();
  }
  const auto* weights = reinterpret_cast<const __m512bh*>(b.weights);
  for (int64_t step = 0; step < b.steps; ++step, inputs += kMr * kStep) {
    prefetcher.turn();
#pragma GCC unroll 1
    for (int64_t pair = 0; pair < kStep / 2; ++pair, weights += 2) {
#pragma GCC unroll 12
      for (int t = 0; t < kTokens; ++t) {
        const auto input = reinterpret_cast<__m512bh>(
            _mm512_set1_epi32(load<int32_t>(inputs + t * kStep + 2 * pair)));
        acc[t][0] = _mm512_dpbf16_ps(acc[t][0], input, weights[0]);
        acc[t][1] = _mm512_dpbf16_ps(acc[t][1], input, weights[1]);
      }
    }
  }
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
    _mm512_store_ps(sums + t * kSumsStride, acc[t][0]);
    _mm512_store_ps(sums + t * kSumsStride + 16, acc[t][1]);
  }
}

void macro_kernel(const BlockProduct& p) {
  const auto group = [](const MicroPanel& b, const Bf16* inputs, float* sums, int64_t tokens,
                        Prefetcher& prefetcher) {
    if (tokens == 1) return micro_kernel<1>(b, inputs, sums, prefetcher);
    if (tokens <= 4) return micro_kernel<4>(b, inputs, sums, prefetcher);
    if (tokens <= 8) return micro_kernel<8>(b, inputs, sums, prefetcher);
    micro_kernel<kMr>(b, inputs, sums, prefetcher);
  };
  bf16_macro_kernel<kMr>(p, kKcSteps, group);
}

}  // namespace

ProductKernel avx512_bf16_product() { return {DType::kBf16, kMr, &macro_kernel}; }

}  // namespace engram::cpu
#endif
