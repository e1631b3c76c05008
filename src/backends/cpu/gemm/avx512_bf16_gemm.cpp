// The GEMM on AVX-512 BF16's dot products: a micro-kernel of up to 12 tokens by 32 outputs.
#ifdef __x86_64__
#include <immintrin.h>

#include "backends/cpu/gemm/widener.hpp"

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
  const bool fp8 = p.weight_type == DType::kE4M3;
  const int64_t passes = ceil_div(p.tokens, kMr) + (fp8 ? 1 : 0);
  for_each_micro_panel(p, kKcSteps, passes, [&](MicroPanel b, Prefetcher& prefetcher) {
    if (fp8) {
      Widener widener(b, p.buffer);
      widener.widen_all(prefetcher);
      b = widener.widened();
    }
    for (int64_t t = 0; t < p.tokens; t += kMr) {
      const int64_t left = p.tokens - t;
      auto multiply = left <= 8 ? micro_kernel<8> : micro_kernel<kMr>;
      if (left <= 4) multiply = left == 1 ? micro_kernel<1> : micro_kernel<4>;
      multiply(b, b.inputs<Bf16>(p, t, kMr), b.sums + t * kSumsStride, prefetcher);
    }
  });
}

}  // namespace

ProductKernel avx512_bf16_product() { return {DType::kBf16, kMr, &macro_kernel}; }

}  // namespace engram::cpu
#endif
