// The macro-kernel that AMX and AVX-512 BF16 share. Highway has neither's instructions.
#pragma once

#include <immintrin.h>

#include "backends/cpu/gemm/macro_kernel.hpp"
#include "base/numbers.hpp"

#define ENGRAM_AVX512_BF16 __attribute__((target("avx512f,avx512bw,avx512bf16")))

namespace engram::cpu {

/// Dequantizes a micro-panel of e4m3 into bfloat16, which holds a code times a power of two
/// exactly, a part at a time.
class Widener {
 public:
  static constexpr int64_t kTileParts = 4;

  Widener(const MicroPanel& b, void* buffer, Prefetcher& prefetcher)
      : b_(b), values_(static_cast<__m512i*>(buffer)), prefetcher_(prefetcher) {}

  /// The micro-panel in the buffer.
  MicroPanel widened() const {
    MicroPanel b = b_;
    b.weights = reinterpret_cast<const uint8_t*>(values_);
    return b;
  }

  /// All of it, in one pass of the prefetcher.
  ENGRAM_AVX512_BF16 void widen_all();

  /// In place of the prefetcher's turn(). It is done after kTileParts passes.
  ENGRAM_AVX512_BF16 void turn() {
    prefetcher_.turn();
    if (parts_done_ == b_.steps * kTileParts) return;
    const int64_t line = parts_done_ * kPartLines;
    const float scale = b_.scales[parts_done_++ / kTileParts];
    widen_lines(b_.weights + line * kCacheLine, kPartLines, scale, values_ + 2 * line);
  }

 private:
  static constexpr int64_t kTileLines = kTileElements / kCacheLine;
  static constexpr int64_t kPartLines = kTileLines / kTileParts;
  static constexpr char kExponentBits = 0x78;

  /// 32 codes, each with its sign in all the high bits.
  ENGRAM_AVX512_BF16 static __m512i load_codes(const uint8_t* from) {
    return _mm512_cvtepi8_epi16(_mm256_load_si256(reinterpret_cast<const __m256i*>(from)));
  }

  /// Corrects the values of a line's codes 0 to 7, which stand for that many 512ths.
  ENGRAM_AVX512_BF16 __attribute__((cold)) static void mend_subnormals(const uint8_t* line,
                                                                       float scale, __m512i* to);

  // A normal code differs from its bfloat16 only in its place and in the exponent's bias. The
  // others are 30,000 times smaller than the largest that a tile's scale allows, and so rare:
  // mending them behind a branch saves a third of the work on all the rest.
  ENGRAM_AVX512_BF16 static void widen_lines(const uint8_t* line, int64_t count, float scale,
                                             __m512i* to) {
    const __m512i sign_and_magnitude = _mm512_set1_epi16(static_cast<int16_t>(0x8000 | 0x7F << 4));
    const __m512i rebias =
        _mm512_set1_epi16(static_cast<int16_t>((bit_cast<uint32_t>(scale) >> 16) - (7 << 7)));
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i, line += kCacheLine, to += 2) {
      for (int64_t half = 0; half < 2; ++half) {
        const __m512i placed = _mm512_slli_epi16(load_codes(line + 32 * half), 4);
        to[half] = _mm512_add_epi16(_mm512_and_si512(placed, sign_and_magnitude), rebias);
      }
      if (_mm512_testn_epi8_mask(_mm512_load_si512(line), _mm512_set1_epi8(kExponentBits)) != 0) {
        mend_subnormals(line, scale, to);
      }
    }
  }

  MicroPanel b_;
  __m512i* values_;
  Prefetcher& prefetcher_;
  int64_t parts_done_ = 0;
};

/// Calls kernel(b, inputs, sums, tokens, side_work) for each group. `tokens` counts from the
/// group's first to the last of all. The kernel calls side_work.turn() in each step.
template <int64_t kMr, class MicroKernel, class SideWork>
void for_each_group(const BlockProduct& p, const MicroPanel& b, const MicroKernel& kernel,
                    SideWork& side_work) {
  for (int64_t t = 0; t < p.tokens; t += kMr) {
    kernel(b, b.inputs<Bf16>(p, t, kMr), b.sums + t * kSumsStride, p.tokens - t, side_work);
  }
}

/// Runs the kernel on each group and each micro-panel, which is then of bfloat16.
template <int64_t kMr, class MicroKernel>
void bf16_macro_kernel(const BlockProduct& p, int64_t kc_steps, const MicroKernel& kernel) {
  const bool fp8 = p.weight_type == DType::kE4M3;
  const int64_t passes = ceil_div(p.tokens, kMr) + (fp8 ? 1 : 0);
  for_each_micro_panel(p, kc_steps, passes, [&](MicroPanel b, Prefetcher& prefetcher) {
    if (fp8) {
      Widener widener(b, p.buffer, prefetcher);
      widener.widen_all();
      b = widener.widened();
    }
    for_each_group<kMr>(p, b, kernel, prefetcher);
  });
}

}  // namespace engram::cpu
