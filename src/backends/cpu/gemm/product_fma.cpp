// The product in float32 multiply-adds, for every instruction set and every type of weights.
#include "backends/cpu/gemm/pieces.hpp"
#include "backends/cpu/simd/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/gemm/product_fma.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

// The sums of a group of tokens and a strip of a panel fill three quarters of the registers.
constexpr int kGroup = kLanes == 16 ? 12 : 6;
constexpr int kStripVectors = HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t kStrip = kStripVectors * kLanes;

// In float32, a piece is two thirds of the first-level cache of a processor with AVX-512, and a
// strip of it half of that of one without.
constexpr int64_t kChunkSteps = 8;
static_assert(kChunkSteps * kTileElements * sizeof(float) <= kPieceBufferBytes);

/// A piece's weights as they are stored. A place on the inner axis is 2 * pair + odd.
template <class Weight>
struct StoredPiece {
  const uint8_t* tiles;
  const float* scales;

  HWY_INLINE Floats scale(int64_t step) const {
    return splat(std::is_same_v<Weight, E4M3> ? scales[step] * 256.0F : 1.0F);
  }

  HWY_INLINE Floats load(Floats scale, int64_t pair, int odd, int64_t column) const {
    if constexpr (std::is_same_v<Weight, Bf16>) {
      const auto both = load_lanes<uint32_t>(tiles + 4 * (pair * kPanel + column));
      return hn::BitCast(kFloats, odd ? both & splat_bits(0xFFFF0000) : hn::ShiftLeft<16>(both));
    } else if constexpr (std::is_same_v<Weight, E4M3>) {
      const auto both = load_lanes<int16_t>(tiles + 2 * (pair * kPanel + column));
      return from_e4m3_over_256(odd ? both : hn::ShiftLeft<8>(both)) * scale;
    } else {
      return load_floats<Weight>(tiles, (2 * pair + odd) * kPanel + column);
    }
  }
};

/// The same in float32, strip after strip: a part of each row would fall into a part of the cache's
/// sets only.
struct WidePiece {
  float* values;

  HWY_INLINE float* at(int64_t pair, int odd, uint64_t column) const {
    return values + (column / kStrip * kChunkSteps * kStep + 2 * pair + odd) * kStrip +
           column % kStrip;
  }
  HWY_INLINE Floats scale(int64_t /*step*/) const { return splat(1.0F); }
  HWY_INLINE Floats load(Floats /*scale*/, int64_t pair, int odd, int64_t column) const {
    return load_lanes<float>(at(pair, odd, column));
  }
};

template <class Weight>
HWY_NOINLINE void widen_strip(const StoredPiece<Weight> from, int64_t steps, int64_t column,
                              const WidePiece to, Lookahead& lookahead) {
  for (int64_t step = 0; step < steps; ++step) {
    lookahead.turn();
    const Floats scale = from.scale(step);
    for (int64_t pair = step * kStep / 2; pair < (step + 1) * kStep / 2; ++pair) {
      for (int64_t i = 0; i < kStrip; i += kLanes) {
        const Floats even = from.load(scale, pair, 0, column + i);
        const Floats odd = from.load(scale, pair, 1, column + i);
        store_floats<float>(even, to.at(pair, 0, column), i);
        store_floats<float>(odd, to.at(pair, 1, column), i);
      }
    }
  }
}

// Every loop over the sums is unrolled early, or GCC would keep a copy of them in memory.
template <int kTokens, int kVectors, class Weights>
HWY_NOINLINE void multiply_strip(const BlockProduct& p, const Piece& piece, const Weights weights,
                                 int64_t token, int64_t column, Lookahead& lookahead) {
  const float* inputs = piece.inputs<float>(p, token, kGroup);
  float* sums = piece.sums + token * kSumsStride + column;
  Floats sum[kTokens][kVectors];
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = t * kSumsStride + v * kLanes;
      sum[t][v] = piece.accumulate ? load_floats<float>(sums, at) : hn::Zero(kFloats);
    }
  }
  for (int64_t step = 0; step < piece.steps; ++step, inputs += kGroup * kStep) {
    lookahead.turn();
    const Floats scale = weights.scale(step);
#pragma GCC unroll 1
    for (int64_t pair = 0; pair < kStep / 2; ++pair) {
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
        Floats weight[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          weight[v] = weights.load(scale, step * kStep / 2 + pair, odd, column + v * kLanes);
        }
#pragma GCC unroll 12
        for (int t = 0; t < kTokens; ++t) {
          const Floats input = splat(inputs[t * kStep + 2 * pair + odd]);
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) sum[t][v] = hn::MulAdd(input, weight[v], sum[t][v]);
        }
      }
    }
  }
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      store_floats<float>(sum[t][v], sums, t * kSumsStride + v * kLanes);
    }
  }
}

// A last group of one or two tokens takes a wider strip, or each multiply-add would wait for the
// one before.
constexpr int kFewVectors = std::min<int>(4, kPanel / kLanes);
constexpr int64_t kFewStrip = kFewVectors * kLanes;

int64_t few_of(int64_t tokens) { return tokens % kGroup <= 2 ? tokens % kGroup : 0; }

/// All tokens by one piece. prepare(column) comes before the first use of each strip.
template <class Weights, class Prepare>
void multiply_piece(const BlockProduct& p, const Piece& piece, Weights weights,
                    Lookahead& lookahead, const Prepare& prepare) {
  const int64_t few = few_of(p.tokens);
  const int64_t many = p.tokens - few;
  for (int64_t column = 0; column < kPanel; column += kStrip) {
    prepare(column);
    for (int64_t t = 0; t < many; t += kGroup) {
      auto multiply = multiply_strip<kGroup, kStripVectors, Weights>;
      if (many - t <= 2 * kGroup / 3) {
        multiply = many - t <= 4 ? multiply_strip<4, kStripVectors, Weights>
                                 : multiply_strip<2 * kGroup / 3, kStripVectors, Weights>;
      }
      multiply(p, piece, weights, t, column, lookahead);
    }
  }
  for (int64_t column = 0; few > 0 && column < kPanel; column += kFewStrip) {
    const auto multiply = few == 1 ? multiply_strip<1, kFewVectors, Weights>
                                   : multiply_strip<2, kFewVectors, Weights>;
    multiply(p, piece, weights, many, column, lookahead);
  }
}

/// Up to this many, each group converts the weights in registers. More share one conversion.
template <class Weight>
constexpr int64_t direct_tokens() {
  if (std::is_same_v<Weight, float>) return INT64_MAX;
  if (std::is_same_v<Weight, Bf16>) return int64_t{12} * kGroup;
  return int64_t{std::is_same_v<Weight, F16> ? 3 : 1} * kGroup;
}

template <class Weight>
void multiply_block(const BlockProduct& p) {
  const bool direct = p.tokens <= direct_tokens<Weight>();
  const int64_t few = few_of(p.tokens);
  const int64_t passes = kPanel / kStrip * (ceil_div(p.tokens - few, kGroup) + (direct ? 0 : 1)) +
                         (few > 0 ? kPanel / kFewStrip : 0);
  for_each_piece(p, kChunkSteps, passes, [&](const Piece& piece, Lookahead& lookahead) {
    const StoredPiece<Weight> stored{piece.weights, piece.scales};
    if (direct) return multiply_piece(p, piece, stored, lookahead, [](int64_t /*column*/) {});
    const WidePiece wide{static_cast<float*>(p.buffer)};
    multiply_piece(p, piece, wide, lookahead, [&](int64_t column) {
      widen_strip(stored, piece.steps, column, wide, lookahead);
    });
  });
}

void multiply(const BlockProduct& p) {
  switch (p.weight_type) {
    case DType::kBf16: return multiply_block<Bf16>(p);
    case DType::kF16: return multiply_block<F16>(p);
    case DType::kE4M3: return multiply_block<E4M3>(p);
    default: return multiply_block<float>(p);
  }
}

ProductKernel kernel() { return {DType::kF32, kGroup, &multiply}; }

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
engram::cpu::ProductKernel engram::cpu::fma_product(Isa isa) {
  return ENGRAM_FOR_ISA(isa, kernel)();
}
#endif
