// The product in the bfloat16 dot products of AMX and of AVX-512 BF16. Highway has neither.
#ifdef __x86_64__
#include <immintrin.h>

#include "backends/cpu/product.hpp"
#include "math/numbers.hpp"

#define ENGRAM_AVX512_BF16 __attribute__((target("avx512f,avx512bw,avx512bf16")))
#define ENGRAM_AMX __attribute__((target("avx512f,avx512bw,avx512bf16,amx-tile,amx-bf16")))

namespace engram::cpu {
namespace {

constexpr int64_t kTileBytes = 2 * kTileElements;
constexpr int64_t kPairBytes = 4 * kPanel;

// A piece is a third of the first-level cache; the inputs and the sums pass through the rest.
constexpr int64_t kChunkSteps = 8;

/// Moves a piece of e4m3 into bfloat16, which holds a code times a power of two exactly.
ENGRAM_AVX512_BF16 void widen(Piece& piece, void* buffer, Lookahead& lookahead) {
  // Codes 0 to 15 stand for that many 512ths. From code 8 on, only the exponent's bias differs.
  const __m512 lowest = _mm512_set_ps(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  auto* to = static_cast<__m512i*>(buffer);
  const auto* from = reinterpret_cast<const __m256i*>(piece.weights);
  for (int64_t step = 0; step < piece.steps; ++step) {
    lookahead.turn();
    const __m512 scaled = _mm512_mul_ps(lowest, _mm512_set1_ps(piece.scales[step] / 512));
    const auto table = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(scaled, scaled));
    const __m512i eight = _mm512_permutexvar_epi16(_mm512_set1_epi16(8), table);
    const __m512i rebias = _mm512_sub_epi16(eight, _mm512_set1_epi16(8 << 4));
    for (int64_t i = 0; i < kTileElements / 32; ++i) {
      const __m512i codes = _mm512_cvtepi8_epi16(_mm256_load_si256(from++));
      const __m512i magnitude = _mm512_and_si512(codes, _mm512_set1_epi16(0x7F));
      const __m512i normal = _mm512_add_epi16(_mm512_slli_epi16(magnitude, 4), rebias);
      const __mmask32 small = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78));
      const __m512i value = _mm512_mask_permutexvar_epi16(normal, small, codes, table);
      constexpr int kFirstOrBoth = 0xF8;  // a | (b & c)
      *to++ = _mm512_ternarylogic_epi32(value, codes, _mm512_set1_epi16(INT16_MIN), kFirstOrBoth);
    }
  }
  piece.weights = static_cast<const uint8_t*>(buffer);
}

/// Calls multiply(piece, inputs, sums, tokens, lookahead) for each group and each piece.
template <int64_t kGroup, class Multiply>
void for_each_group(const BlockProduct& p, const Multiply& multiply) {
  const int64_t groups = ceil_div(p.tokens, kGroup);
  const int64_t passes = groups + (p.weight_type == DType::kE4M3 ? 1 : 0);
  for (int64_t i = 0; i < count_pieces(p); ++i) {
    Piece piece = piece_at(p, i);
    Lookahead lookahead = piece.lookahead(passes * piece.steps);
    if (p.weight_type == DType::kE4M3) widen(piece, p.buffer, lookahead);
    for (int64_t g = 0; g < groups; ++g) {
      const Bf16* inputs =
          static_cast<const Bf16*>(p.inputs) + (g * p.steps + piece.first_step) * kGroup * kStep;
      multiply(piece, inputs, piece.sums + g * kGroup * kSumsStride, p.tokens - g * kGroup,
               lookahead);
    }
  }
}

constexpr int kVectorGroup = 12;

template <int kTokens>
ENGRAM_AVX512_BF16 void multiply_vectors(const Piece& piece, const Bf16* inputs, float* sums,
                                         Lookahead& lookahead) {
  __m512 sum[kTokens][2];
  for (int t = 0; t < kTokens; ++t) {
    for (int64_t v = 0; v < 2; ++v) {
      const float* from = sums + t * kSumsStride + 16 * v;
      sum[t][v] = piece.accumulate ? _mm512_load_ps(from) : _mm512_setzero_ps();
    }
  }
  const auto* weights = reinterpret_cast<const __m512i*>(piece.weights);
  for (int64_t step = 0; step < piece.steps; ++step, inputs += kVectorGroup * kStep) {
    lookahead.turn();
#pragma GCC unroll 1
    for (int64_t pair = 0; pair < kStep / 2; ++pair, weights += 2) {
#pragma GCC unroll 12
      for (int t = 0; t < kTokens; ++t) {
        const __m512i input = _mm512_set1_epi32(load<int32_t>(inputs + t * kStep + 2 * pair));
        for (int v = 0; v < 2; ++v) {
          sum[t][v] = _mm512_dpbf16_ps(sum[t][v], reinterpret_cast<__m512bh>(input),
                                       reinterpret_cast<__m512bh>(weights[v]));
        }
      }
    }
  }
  for (int t = 0; t < kTokens; ++t) {
    for (int64_t v = 0; v < 2; ++v) _mm512_store_ps(sums + t * kSumsStride + 16 * v, sum[t][v]);
  }
}

void multiply_with_vectors(const BlockProduct& p) {
  for_each_group<kVectorGroup>(p, [](const Piece& piece, const Bf16* inputs, float* sums,
                                     int64_t tokens, Lookahead& lookahead) {
    if (tokens == 1) return multiply_vectors<1>(piece, inputs, sums, lookahead);
    if (tokens <= 4) return multiply_vectors<4>(piece, inputs, sums, lookahead);
    if (tokens <= 8) return multiply_vectors<8>(piece, inputs, sums, lookahead);
    multiply_vectors<kVectorGroup>(piece, inputs, sums, lookahead);
  });
}

constexpr int64_t kTileRows = 16;
constexpr int64_t kTileGroup = 2 * kTileRows;

/// Eight registers of 16 rows of 64 bytes, as LDTILECFG reads it.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileConfig kTileConfig;

/// Registers 0 to 3 hold sums, 4 and 5 inputs, 6 and 7 weights. The inputs are loaded with the
/// streaming hint, so that they do not push the piece out of the first-level cache.
template <bool kBothHalves>
ENGRAM_AMX void multiply_tiles(const Piece& piece, const Bf16* inputs, float* sums,
                               Lookahead& lookahead) {
  constexpr int64_t kSumsBytes = kSumsStride * sizeof(float);
  float* lower_sums = sums + kTileRows * kSumsStride;
  asm volatile("" ::: "memory");  // GCC's tile loads do not tell it that they read memory
  if (piece.accumulate) {
    _tile_loadd(0, sums, kSumsBytes);
    _tile_loadd(1, sums + 16, kSumsBytes);
    if (kBothHalves) _tile_loadd(2, lower_sums, kSumsBytes);
    if (kBothHalves) _tile_loadd(3, lower_sums + 16, kSumsBytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  const uint8_t* weights = piece.weights;
  for (int64_t step = 0; step < piece.steps; ++step) {
    _tile_stream_loadd(4, inputs, 64);
    _tile_loadd(6, weights, kPairBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, weights + 64, kPairBytes);
    _tile_dpbf16ps(1, 4, 7);
    if (kBothHalves) {
      _tile_stream_loadd(5, inputs + kTileRows * kStep, 64);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    lookahead.turn();
    inputs += kTileGroup * kStep;
    weights += kTileBytes;
  }
  _tile_stored(0, sums, kSumsBytes);
  _tile_stored(1, sums + 16, kSumsBytes);
  if (kBothHalves) _tile_stored(2, lower_sums, kSumsBytes);
  if (kBothHalves) _tile_stored(3, lower_sums + 16, kSumsBytes);
}

ENGRAM_AMX void multiply_with_tiles(const BlockProduct& p) {
  _tile_loadconfig(&kTileConfig);  // other libraries on this thread may have set their own
  for_each_group<kTileGroup>(p, [](const Piece& piece, const Bf16* inputs, float* sums,
                                   int64_t tokens, Lookahead& lookahead) {
    if (tokens <= kTileRows) return multiply_tiles<false>(piece, inputs, sums, lookahead);
    multiply_tiles<true>(piece, inputs, sums, lookahead);
  });
  _tile_release();
}

}  // namespace

ProductKernel avx512_bf16_product() {
  return {DType::kBf16, kVectorGroup, kChunkSteps, &multiply_with_vectors};
}

ProductKernel amx_product() {
  return {DType::kBf16, kTileGroup, kChunkSteps, &multiply_with_tiles};
}

}  // namespace engram::cpu
#endif
