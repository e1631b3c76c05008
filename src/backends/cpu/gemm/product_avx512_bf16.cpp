// The product in the dot products of AVX-512 BF16.
#ifdef __x86_64__
#include <immintrin.h>

#include "backends/cpu/gemm/pieces_bf16.hpp"

namespace engram::cpu {
namespace {

constexpr int kGroup = 12;

// A piece is a third of the first-level cache; the inputs and the sums pass through the rest.
constexpr int64_t kChunkSteps = 8;

// Every loop over the sums is unrolled early, or GCC would keep a copy of them in memory.
template <int kTokens>
ENGRAM_AVX512_BF16 void multiply_group(const Piece& piece, const Bf16* inputs, float* sums,
                                       Lookahead& lookahead) {
  __m512 sum[kTokens][2];
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
    sum[t][0] = piece.accumulate ? _mm512_load_ps(sums + t * kSumsStride) : _mm512_setzero_ps();
    sum[t][1] =
        piece.accumulate ? _mm512_load_ps(sums + t * kSumsStride + 16) : _mm512_setzero_ps();
  }
  const auto* weights = reinterpret_cast<const __m512bh*>(piece.weights);
  for (int64_t step = 0; step < piece.steps; ++step, inputs += kGroup * kStep) {
    lookahead.turn();
#pragma GCC unroll 1
    for (int64_t pair = 0; pair < kStep / 2; ++pair, weights += 2) {
#pragma GCC unroll 12
      for (int t = 0; t < kTokens; ++t) {
        const auto input = reinterpret_cast<__m512bh>(
            _mm512_set1_epi32(load<int32_t>(inputs + t * kStep + 2 * pair)));
        sum[t][0] = _mm512_dpbf16_ps(sum[t][0], input, weights[0]);
        sum[t][1] = _mm512_dpbf16_ps(sum[t][1], input, weights[1]);
      }
    }
  }
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
    _mm512_store_ps(sums + t * kSumsStride, sum[t][0]);
    _mm512_store_ps(sums + t * kSumsStride + 16, sum[t][1]);
  }
}

void multiply(const BlockProduct& p) {
  const auto group = [](const Piece& piece, const Bf16* inputs, float* sums, int64_t tokens,
                        Lookahead& lookahead) {
    if (tokens == 1) return multiply_group<1>(piece, inputs, sums, lookahead);
    if (tokens <= 4) return multiply_group<4>(piece, inputs, sums, lookahead);
    if (tokens <= 8) return multiply_group<8>(piece, inputs, sums, lookahead);
    multiply_group<kGroup>(piece, inputs, sums, lookahead);
  };
  for_each_bf16_group<kGroup>(p, kChunkSteps, group);
}

}  // namespace

ProductKernel avx512_bf16_product() { return {DType::kBf16, kGroup, &multiply}; }

}  // namespace engram::cpu
#endif
