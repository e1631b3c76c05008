// The macro-kernel that AMX and AVX-512 BF16 share. Highway has neither's instructions.
#pragma once

#include "backends/cpu/gemm/macro_kernel.hpp"
#include "base/numbers.hpp"

#define ENGRAM_AVX512_BF16 __attribute__((target("avx512f,avx512bw,avx512bf16")))

namespace engram::cpu {

/// Dequantizes a micro-panel of e4m3 into bfloat16, which holds a code times a power of two
/// exactly. It is one pass of the prefetcher.
ENGRAM_AVX512_BF16 void widen_to_bf16(MicroPanel& b, void* buffer, Prefetcher& prefetcher);

/// Calls kernel(b, inputs, sums, tokens, prefetcher) for each group and each micro-panel, which is
/// then of bfloat16. `tokens` counts from the group's first to the last of all.
template <int64_t kMr, class MicroKernel>
void bf16_macro_kernel(const BlockProduct& p, int64_t kc_steps, const MicroKernel& kernel) {
  const bool fp8 = p.weight_type == DType::kE4M3;
  const int64_t passes = ceil_div(p.tokens, kMr) + (fp8 ? 1 : 0);
  for_each_micro_panel(p, kc_steps, passes, [&](MicroPanel b, Prefetcher& prefetcher) {
    if (fp8) widen_to_bf16(b, p.buffer, prefetcher);
    for (int64_t t = 0; t < p.tokens; t += kMr) {
      kernel(b, b.inputs<Bf16>(p, t, kMr), b.sums + t * kSumsStride, p.tokens - t, prefetcher);
    }
  });
}

}  // namespace engram::cpu
