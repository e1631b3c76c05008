// The product in float32 multiply-adds, for every instruction set and every type of weights.
#include "backends/cpu/product.hpp"
#include "backends/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/product_fma.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

// The sums of a group of tokens and a strip of a panel fill three quarters of the registers.
constexpr int kGroup = kLanes == 16 ? 12 : 6;
constexpr int kStripVectors = HWY_ARCH_ARM_A64 ? 4 : 2;

// In float32, a piece is two thirds of the first-level cache of a processor with AVX-512, and a
// strip of it half of that of one without.
constexpr int64_t kChunkSteps = 8;

/// A vector of a tile's columns, at place 2 * pair + odd of its step.
template <class Weight>
HWY_INLINE Floats load_weights(const uint8_t* tile, Floats scale, int64_t pair, bool odd,
                               int64_t column) {
  if constexpr (std::is_same_v<Weight, Bf16>) {
    const auto both = load_lanes<uint32_t>(tile + 4 * (pair * kPanel + column));
    return hn::BitCast(kFloats, odd ? both & splat_bits(0xFFFF0000) : hn::ShiftLeft<16>(both));
  } else if constexpr (std::is_same_v<Weight, E4M3>) {
    const auto both = load_lanes<int16_t>(tile + 2 * (pair * kPanel + column));
    return from_e4m3_over_256(odd ? both : hn::ShiftLeft<8>(both)) * scale;
  } else {
    return load_floats<Weight>(tile, (2 * pair + (odd ? 1 : 0)) * kPanel + column);
  }
}

template <class Weight>
HWY_INLINE Floats tile_scale(const Piece& piece, int64_t step) {
  return splat(std::is_same_v<Weight, E4M3> ? piece.scales[step] * 256.0F : 1.0F);
}

template <class Weight, int kTokens, int kVectors>
HWY_NOINLINE void multiply_strip(const Piece& piece, int64_t column, const float* inputs,
                                 float* sums, Lookahead& lookahead) {
  Floats sum[kTokens][kVectors];
  for (int t = 0; t < kTokens; ++t) {
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = t * kSumsStride + column + v * kLanes;
      sum[t][v] = piece.accumulate ? load_floats<float>(sums, at) : hn::Zero(kFloats);
    }
  }
  for (int64_t step = 0; step < piece.steps; ++step, inputs += kGroup * kStep) {
    lookahead.turn();
    const uint8_t* tile = piece.weights + step * kTileElements * int64_t{sizeof(Weight)};
    const Floats scale = tile_scale<Weight>(piece, step);
#pragma GCC unroll 1
    for (int64_t pair = 0; pair < kStep / 2; ++pair) {
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
        Floats weight[kVectors];
        for (int v = 0; v < kVectors; ++v) {
          weight[v] = load_weights<Weight>(tile, scale, pair, odd != 0, column + v * kLanes);
        }
#pragma GCC unroll 12
        for (int t = 0; t < kTokens; ++t) {
          const Floats input = splat(inputs[t * kStep + 2 * pair + odd]);
          for (int v = 0; v < kVectors; ++v) sum[t][v] = hn::MulAdd(input, weight[v], sum[t][v]);
        }
      }
    }
  }
  for (int t = 0; t < kTokens; ++t) {
    for (int v = 0; v < kVectors; ++v) {
      store_floats<float>(sum[t][v], sums, t * kSumsStride + column + v * kLanes);
    }
  }
}

/// All groups, each kTokens high, by one piece.
template <class Weight, int kTokens>
void multiply_groups(const BlockProduct& p, const Piece& piece, int64_t begin, int64_t end,
                     int64_t next_bytes) {
  // Few tokens take a wider strip, or each multiply-add would wait for the one before.
  constexpr int kVectors = kTokens <= 2 ? std::min<int>(4, kPanel / kLanes) : kStripVectors;
  constexpr int64_t kStrip = kVectors * kLanes;
  Lookahead lookahead(piece.next, next_bytes, kPanel / kStrip * (end - begin) * piece.steps);
  for (int64_t column = 0; column < kPanel; column += kStrip) {
    for (int64_t g = begin; g < end; ++g) {
      const float* inputs =
          static_cast<const float*>(p.inputs) + (g * p.steps + piece.first_step) * kGroup * kStep;
      multiply_strip<Weight, kTokens, kVectors>(piece, column, inputs,
                                                piece.sums + g * kGroup * kSumsStride, lookahead);
    }
  }
}

template <class Weight>
void multiply_piece(const BlockProduct& p, const Piece& piece) {
  const int64_t rest = p.tokens % kGroup;
  const int64_t whole = p.tokens / kGroup + (rest > 2 * kGroup / 3 ? 1 : 0);
  if (whole > 0) multiply_groups<Weight, kGroup>(p, piece, 0, whole, piece.next_bytes);
  if (whole * kGroup >= p.tokens) return;
  const int64_t next_bytes = whole > 0 ? 0 : piece.next_bytes;
  if (rest == 1) return multiply_groups<Weight, 1>(p, piece, whole, whole + 1, next_bytes);
  if (rest == 2) return multiply_groups<Weight, 2>(p, piece, whole, whole + 1, next_bytes);
  if (rest <= 4) return multiply_groups<Weight, 4>(p, piece, whole, whole + 1, next_bytes);
  multiply_groups<Weight, 2 * kGroup / 3>(p, piece, whole, whole + 1, next_bytes);
}

template <class Weight>
Piece widen(Piece piece, float* buffer) {
  for (int64_t step = 0; step < piece.steps; ++step) {
    const uint8_t* tile = piece.weights + step * kTileElements * int64_t{sizeof(Weight)};
    const Floats scale = tile_scale<Weight>(piece, step);
    for (int64_t pair = 0; pair < kStep / 2; ++pair) {
      float* to = buffer + (step * kStep + 2 * pair) * kPanel;
      for (int64_t column = 0; column < kPanel; column += kLanes) {
        const Floats even = load_weights<Weight>(tile, scale, pair, false, column);
        const Floats odd = load_weights<Weight>(tile, scale, pair, true, column);
        store_floats<float>(even, to, column);
        store_floats<float>(odd, to, kPanel + column);
      }
    }
  }
  piece.weights = reinterpret_cast<const uint8_t*>(buffer);
  return piece;
}

template <class Weight>
void multiply_block(const BlockProduct& p) {
  // A few groups each convert the weights in registers. More share one conversion.
  constexpr int kDirectGroups = std::is_same_v<Weight, E4M3> ? 1 : 3;
  for (int64_t i = 0; i < count_pieces(p); ++i) {
    if (std::is_same_v<Weight, float> || p.tokens <= int64_t{kDirectGroups} * kGroup) {
      multiply_piece<Weight>(p, piece_at(p, i));
    } else {
      multiply_piece<float>(p, widen<Weight>(piece_at(p, i), static_cast<float*>(p.buffer)));
    }
  }
}

void multiply(const BlockProduct& p) {
  switch (p.weight_type) {
    case DType::kBf16: return multiply_block<Bf16>(p);
    case DType::kF16: return multiply_block<F16>(p);
    case DType::kE4M3: return multiply_block<E4M3>(p);
    default: return multiply_block<float>(p);
  }
}

ProductKernel kernel() { return {DType::kF32, kGroup, kChunkSteps, &multiply}; }

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
engram::cpu::ProductKernel engram::cpu::fma_product(Isa isa) {
  return ENGRAM_FOR_ISA(isa, kernel)();
}
#endif
