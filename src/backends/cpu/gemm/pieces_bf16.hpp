// What the two kernels with bfloat16 dot products share. Highway has neither's instructions.
#pragma once

#include "backends/cpu/gemm/pieces.hpp"
#include "base/numbers.hpp"

#define ENGRAM_AVX512_BF16 __attribute__((target("avx512f,avx512bw,avx512bf16")))

namespace engram::cpu {

/// Moves a piece of e4m3 into bfloat16, which holds a code times a power of two exactly. It is one
/// pass of the lookahead.
ENGRAM_AVX512_BF16 void widen_to_bf16(Piece& piece, void* buffer, Lookahead& lookahead);

/// Calls multiply(piece, inputs, sums, tokens, lookahead) for each group and each piece, which is
/// then of bfloat16. `tokens` counts from the group's first to the last of all.
template <int64_t kGroup, class Multiply>
void for_each_bf16_group(const BlockProduct& p, int64_t chunk_steps, const Multiply& multiply) {
  const bool narrow = p.weight_type == DType::kE4M3;
  const int64_t passes = ceil_div(p.tokens, kGroup) + (narrow ? 1 : 0);
  for_each_piece(p, chunk_steps, passes, [&](Piece piece, Lookahead& lookahead) {
    if (narrow) widen_to_bf16(piece, p.buffer, lookahead);
    for (int64_t t = 0; t < p.tokens; t += kGroup) {
      multiply(piece, piece.inputs<Bf16>(p, t, kGroup), piece.sums + t * kSumsStride, p.tokens - t,
               lookahead);
    }
  });
}

}  // namespace engram::cpu
