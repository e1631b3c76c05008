#ifdef __x86_64__
#include "backends/cpu/gemm/bf16_macro_kernel.hpp"

#include <immintrin.h>

namespace engram::cpu {
namespace {

constexpr char kExponentBits = 0x78;

/// 32 codes, each with its sign in all the high bits.
ENGRAM_AVX512_BF16 __m512i load_codes(const uint8_t* from) {
  return _mm512_cvtepi8_epi16(_mm256_load_si256(reinterpret_cast<const __m256i*>(from)));
}

/// Corrects the values of a line's codes 0 to 7, which stand for that many 512ths.
ENGRAM_AVX512_BF16 __attribute__((cold, noinline)) void mend_subnormals(const uint8_t* line,
                                                                        float scale, __m512i* to) {
  const __m512 lowest = _mm512_set_ps(0, 0, 0, 0, 0, 0, 0, 0, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512 scaled = _mm512_mul_ps(lowest, _mm512_set1_ps(scale / 512));
  const auto table = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(scaled, scaled));
  for (int64_t half = 0; half < 2; ++half) {
    const __m512i codes = load_codes(line + 32 * half);
    const __mmask32 small = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(kExponentBits));
    const __m512i value = _mm512_mask_permutexvar_epi16(to[half], small, codes, table);
    constexpr int kFirstOrBoth = 0xF8;  // a | (b & c)
    to[half] = _mm512_ternarylogic_epi32(value, codes, _mm512_set1_epi16(INT16_MIN), kFirstOrBoth);
  }
}

}  // namespace

// A normal code differs from its bfloat16 only in its place and in the exponent's bias. The others
// are 30,000 times smaller than the largest that a tile's scale allows, and so rare: mending them
// behind a branch saves a third of the work on all the rest.
ENGRAM_AVX512_BF16 void widen_to_bf16(MicroPanel& b, void* buffer, Prefetcher& prefetcher) {
  const __m512i sign_and_magnitude = _mm512_set1_epi16(static_cast<int16_t>(0x8000 | 0x7F << 4));
  const uint8_t* line = b.weights;
  auto* to = static_cast<__m512i*>(buffer);
  for (int64_t step = 0; step < b.steps; ++step) {
    prefetcher.turn();
    const float scale = b.scales[step];
    const __m512i rebias =
        _mm512_set1_epi16(static_cast<int16_t>((bit_cast<uint32_t>(scale) >> 16) - (7 << 7)));
#pragma GCC unroll 4
    for (int64_t i = 0; i < kTileElements / kCacheLine; ++i, line += kCacheLine, to += 2) {
      for (int64_t half = 0; half < 2; ++half) {
        const __m512i placed = _mm512_slli_epi16(load_codes(line + 32 * half), 4);
        to[half] = _mm512_add_epi16(_mm512_and_si512(placed, sign_and_magnitude), rebias);
      }
      if (_mm512_testn_epi8_mask(_mm512_load_si512(line), _mm512_set1_epi8(kExponentBits)) != 0) {
        mend_subnormals(line, scale, to);
      }
    }
  }
  b.weights = static_cast<const uint8_t*>(buffer);
}

}  // namespace engram::cpu
#endif
