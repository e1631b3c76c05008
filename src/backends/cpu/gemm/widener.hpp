// FP8 weights for AMX and AVX-512 BF16, which multiply bfloat16. Highway has neither's
// instructions.
#pragma once

#include <immintrin.h>

#include "backends/cpu/gemm/macro_kernel.hpp"
#include "base/numbers.hpp"

#define ENGRAM_AVX512_BF16 __attribute__((target("avx512f,avx512bw,avx512bf16")))

namespace engram::cpu {

/// Dequantizes a micro-panel of e4m3 into bfloat16, which holds a code times a power of two
/// exactly, half a tile at a time.
class Widener {
 public:
  Widener(const MicroPanel& b, void* buffer) : b_(b), values_(static_cast<__m512i*>(buffer)) {}

  /// The micro-panel in the buffer.
  MicroPanel widened() const {
    MicroPanel b = b_;
    b.weights = reinterpret_cast<const uint8_t*>(values_);
    return b;
  }

  /// All of it, in one pass of the prefetcher.
  ENGRAM_AVX512_BF16 void widen_all(Prefetcher& prefetcher);

  /// The next halves of tiles, as far as there are any.
  ENGRAM_AVX512_BF16 void widen_halves(int64_t count) {
    const int64_t end = std::min(halves_done_ + count, 2 * b_.steps);
    for (; halves_done_ < end; ++halves_done_) {
      const int64_t line = halves_done_ * (kTileLines / 2);
      widen_lines(b_.weights + line * kCacheLine, kTileLines / 2, b_.scales[halves_done_ / 2],
                  values_ + 2 * line);
    }
  }

 private:
  static constexpr int64_t kTileLines = kTileElements / kCacheLine;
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
  int64_t halves_done_ = 0;
};

}  // namespace engram::cpu
