#ifdef __x86_64__
#include "backends/cpu/gemm/widener.hpp"

namespace engram::cpu {

ENGRAM_AVX512_BF16 void Widener::widen_all(Prefetcher& prefetcher) {
  for (int64_t step = 0; step < b_.steps; ++step) {
    prefetcher.turn();
    widen_lines(b_.weights + step * kTileElements, kTileLines, b_.scales[step],
                values_ + 2 * step * kTileLines);
  }
}

ENGRAM_AVX512_BF16 __attribute__((noinline)) void Widener::mend_subnormals(const uint8_t* line,
                                                                           float scale,
                                                                           __m512i* to) {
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

}  // namespace engram::cpu
#endif
