// The GEMM on AMX: a micro-kernel of 32 tokens by 32 outputs, in tile registers of bfloat16.
#ifdef __x86_64__
#include <immintrin.h>

#include "backends/cpu/gemm/widener.hpp"

#define ENGRAM_AMX __attribute__((target("avx512f,avx512bw,avx512bf16,amx-tile,amx-bf16")))

namespace engram::cpu {
namespace {

constexpr int64_t kTileBytes = 2 * kTileElements;
constexpr int64_t kPairBytes = 4 * kPanel;
constexpr int64_t kTileRows = 16;
constexpr int64_t kMr = 2 * kTileRows;

// A micro-panel of B is two thirds of L1; A and C pass through the rest.
constexpr int64_t kKcSteps = 16;
static_assert(kKcSteps * kTileBytes <= kPieceBufferBytes);

// With up to this many tokens, FP8 weights take half that KC. A large one saves loads and stores of
// C, but then the codes do not fit into L1 together with their widened form.
constexpr int64_t kFewTokens = 2 * kMr;

// How far the widening stays ahead of the product. A tile load waits for stores still under way.
constexpr int64_t kLeadTurns = 2;

/// Eight registers of 16 rows of 64 bytes, as LDTILECFG reads it.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

/// Tile registers 0 to 3 are the accumulators, 4 and 5 hold A, 6 and 7 B. A is loaded with the
/// streaming hint, so that it does not evict B's micro-panel from L1.
template <bool kBothHalves, class SideWork>
ENGRAM_AMX void micro_kernel(const MicroPanel& b, const Bf16* inputs, float* sums,
                             SideWork& side_work) {
  constexpr int64_t kSumsBytes = kSumsStride * sizeof(float);
  float* lower_sums = sums + kTileRows * kSumsStride;
  asm volatile("" ::: "memory");  // GCC's tile loads do not tell it that they read memory
  if (b.accumulate) {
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
  const uint8_t* weights = b.weights;
  for (int64_t step = 0; step < b.steps; ++step) {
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
    side_work.turn();
    inputs += kMr * kStep;
    weights += kTileBytes;
  }
  _tile_stored(0, sums, kSumsBytes);
  _tile_stored(1, sums + 16, kSumsBytes);
  if (kBothHalves) _tile_stored(2, lower_sums, kSumsBytes);
  if (kBothHalves) _tile_stored(3, lower_sums + 16, kSumsBytes);
}

/// The group that starts with `token`. Each step ends with side_work.turn().
template <class SideWork>
void multiply_group(const BlockProduct& p, const MicroPanel& b, int64_t token,
                    SideWork& side_work) {
  const Bf16* inputs = b.inputs<Bf16>(p, token, kMr);
  float* sums = b.sums + token * kSumsStride;
  if (p.tokens - token <= kTileRows) return micro_kernel<false>(b, inputs, sums, side_work);
  micro_kernel<true>(b, inputs, sums, side_work);
}

void bf16_macro_kernel(const BlockProduct& p) {
  const int64_t groups = ceil_div(p.tokens, kMr);
  for_each_micro_panel(p, kKcSteps, groups, [&](const MicroPanel& b, Prefetcher& prefetcher) {
    for (int64_t t = 0; t < p.tokens; t += kMr) multiply_group(p, b, t, prefetcher);
  });
}

struct PrefetchAndWiden {
  Prefetcher& prefetcher;
  Widener widener;
  int64_t halves;  // in each turn

  ENGRAM_AMX void turn() {
    prefetcher.turn();
    widener.widen_halves(halves);
  }
};

/// The vector units widen while the tile unit multiplies, into one buffer that stays in L1. A
/// micro-panel's first half overwrites what the last group has read of the one before, and its
/// second half keeps ahead of its own first group. A single group has to keep behind all of it.
void fp8_macro_kernel(const BlockProduct& p) {
  const int64_t groups = ceil_div(p.tokens, kMr);
  const bool defers_last = groups > 1;
  const int64_t last = (groups - (defers_last ? 1 : 0)) * kMr;
  const int64_t kc_steps = p.tokens <= kFewTokens ? kKcSteps / 2 : kKcSteps;
  MicroPanel before{};
  for_each_micro_panel(p, kc_steps, groups, [&](const MicroPanel& codes, Prefetcher& prefetcher) {
    PrefetchAndWiden both{prefetcher, Widener(codes, p.buffer), defers_last ? 1 : 2};
    const MicroPanel b = both.widener.widened();
    if (defers_last && before.steps > 0) {
      multiply_group(p, before, last, both);
    } else if (defers_last) {
      for (int64_t step = 0; step < b.steps; ++step) both.turn();
    }
    both.widener.widen_halves(kLeadTurns * both.halves);
    multiply_group(p, b, 0, both);
    for (int64_t t = kMr; t < last; t += kMr) multiply_group(p, b, t, prefetcher);
    before = b;
  });
  Prefetcher idle(0, 1);
  if (defers_last) multiply_group(p, before, last, idle);
}

ENGRAM_AMX void macro_kernel(const BlockProduct& p) {
  // An instruction's time grows with its rows, so a few tokens get no more than they fill.
  TileConfig config;
  const auto rows = static_cast<uint8_t>(std::min(p.tokens, kTileRows));
  config.rows[0] = config.rows[1] = config.rows[4] = rows;
  asm volatile("" : : "r"(&config) : "memory");  // GCC takes LDTILECFG to read 8 bytes only
  _tile_loadconfig(&config);
  (p.weight_type == DType::kE4M3 ? fp8_macro_kernel : bf16_macro_kernel)(p);
  _tile_release();
}

}  // namespace

ProductKernel amx_product() { return {DType::kBf16, kMr, &macro_kernel}; }

}  // namespace engram::cpu
#endif
