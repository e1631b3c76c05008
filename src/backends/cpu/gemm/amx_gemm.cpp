// The GEMM on AMX: a micro-kernel of 32 tokens by 32 outputs, in tile registers of bfloat16.
#ifdef __x86_64__
#include <immintrin.h>

#include <utility>

#include "backends/cpu/gemm/bf16_macro_kernel.hpp"

#define ENGRAM_AMX __attribute__((target("avx512f,avx512bw,avx512bf16,amx-tile,amx-bf16")))

namespace engram::cpu {
namespace {

constexpr int64_t kTileBytes = 2 * kTileElements;
constexpr int64_t kPairBytes = 4 * kPanel;
constexpr int64_t kTileRows = 16;
constexpr int64_t kMr = 2 * kTileRows;

// A micro-panel of B is two thirds of L1; A and C pass through the rest.
constexpr int64_t kKcSteps = 16;
static_assert(2 * kKcSteps * kTileBytes <= kPieceBufferBytes);

// With more tokens than this, a micro-panel has passes enough to widen the next one in.
constexpr int64_t kFewTokens = Widener::kTileParts * kMr;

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

constexpr auto kGroupKernel = [](const MicroPanel& b, const Bf16* inputs, float* sums,
                                 int64_t tokens, auto& side_work) {
  if (tokens <= kTileRows) return micro_kernel<false>(b, inputs, sums, side_work);
  micro_kernel<true>(b, inputs, sums, side_work);
};

/// For e4m3, double-buffered: the vector units, which AMX leaves idle, widen each micro-panel while
/// the one before it is multiplied. That one is never shorter, so its passes have turns enough.
void pipelined_macro_kernel(const BlockProduct& p) {
  auto* filling = static_cast<uint8_t*>(p.buffer);
  uint8_t* other = filling + kKcSteps * kTileBytes;
  MicroPanel ready{};
  const int64_t groups = ceil_div(p.tokens, kMr);
  for_each_micro_panel(p, kKcSteps, groups, [&](const MicroPanel& b, Prefetcher& prefetcher) {
    Widener widener(b, filling, prefetcher);
    if (ready.steps == 0) {
      for (int64_t turn = 0; turn < groups * b.steps; ++turn) widener.turn();
    } else {
      for_each_group<kMr>(p, ready, kGroupKernel, widener);
    }
    ready = widener.widened();
    std::swap(filling, other);
  });
  Prefetcher idle(0, 1);
  for_each_group<kMr>(p, ready, kGroupKernel, idle);
}

ENGRAM_AMX void macro_kernel(const BlockProduct& p) {
  // An instruction's time grows with its rows, so a few tokens get no more than they fill.
  TileConfig config;
  const auto rows = static_cast<uint8_t>(std::min(p.tokens, kTileRows));
  config.rows[0] = config.rows[1] = config.rows[4] = rows;
  asm volatile("" : : "r"(&config) : "memory");  // GCC takes LDTILECFG to read 8 bytes only
  _tile_loadconfig(&config);
  if (p.weight_type != DType::kE4M3) {
    bf16_macro_kernel<kMr>(p, kKcSteps, kGroupKernel);
  } else if (p.tokens <= kFewTokens) {
    // A large KC saves loads and stores of C. But so long a micro-panel of e4m3 does not fit into
    // L1 together with its widened form, and with few tokens that costs more.
    bf16_macro_kernel<kMr>(p, kKcSteps / 2, kGroupKernel);
  } else {
    pipelined_macro_kernel(p);
  }
  _tile_release();
}

}  // namespace

ProductKernel amx_product() { return {DType::kBf16, kMr, &macro_kernel}; }

}  // namespace engram::cpu
#endif
