// The GEMM in float32 FMAs, for every instruction set and every type of weights. A micro-kernel has
// MR tokens by NR outputs, a strip of a panel.
#include "backends/cpu/gemm/macro_kernel.hpp"
#include "backends/cpu/simd/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/gemm/fma_gemm.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

// The MR by NR accumulators fill three quarters of the registers.
constexpr int kMr = kLanes == 16 ? 12 : 6;
constexpr int kNrVectors = HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t kNr = kNrVectors * kLanes;

// In float32, a micro-panel is two thirds of the L1 of a processor with AVX-512, and a strip of it
// half of that of one without.
constexpr int64_t kKcSteps = 8;
static_assert(kKcSteps * kTileElements * sizeof(float) <= kPieceBufferBytes);

/// A micro-panel of B as it was packed, widened in registers. An index of K is 2 * pair + odd.
template <class Weight>
struct PackedB {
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

/// The same, widened into a buffer of float32. It lies strip after strip: a part of each row would
/// use only a part of L1's sets.
struct WidenedB {
  float* values;

  HWY_INLINE float* at(int64_t pair, int odd, uint64_t column) const {
    return values + (column / kNr * kKcSteps * kStep + 2 * pair + odd) * kNr + column % kNr;
  }
  HWY_INLINE Floats scale(int64_t /*step*/) const { return splat(1.0F); }
  HWY_INLINE Floats load(Floats /*scale*/, int64_t pair, int odd, int64_t column) const {
    return load_lanes<float>(at(pair, odd, column));
  }
};

template <class Weight>
HWY_NOINLINE void widen_strip(const PackedB<Weight> from, int64_t steps, int64_t column,
                              const WidenedB to, Prefetcher& prefetcher) {
  for (int64_t step = 0; step < steps; ++step) {
    prefetcher.turn();
    const Floats scale = from.scale(step);
    for (int64_t pair = step * kStep / 2; pair < (step + 1) * kStep / 2; ++pair) {
      for (int64_t i = 0; i < kNr; i += kLanes) {
        const Floats even = from.load(scale, pair, 0, column + i);
        const Floats odd = from.load(scale, pair, 1, column + i);
        store_floats<float>(even, to.at(pair, 0, column), i);
        store_floats<float>(odd, to.at(pair, 1, column), i);
      }
    }
  }
}

// Every loop over the accumulators is unrolled early, or GCC would keep a copy of them in memory.
template <int kTokens, int kVectors, class Weights>
HWY_NOINLINE void micro_kernel(const BlockProduct& p, const MicroPanel& b, const Weights weights,
                               int64_t token, int64_t column, Prefetcher& prefetcher) {
  const float* inputs = b.inputs<float>(p, token, kMr);
  float* sums = b.sums + token * kSumsStride + column;
  Floats acc[kTokens][kVectors];
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = t * kSumsStride + v * kLanes;
      acc[t][v] = b.accumulate ? load_floats<float>(sums, at) : hn::Zero(kFloats);
    }
  }
  for (int64_t step = 0; step < b.steps; ++step, inputs += kMr * kStep) {
    prefetcher.turn();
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
          for (int v = 0; v < kVectors; ++v) acc[t][v] = hn::MulAdd(input, weight[v], acc[t][v]);
        }
      }
    }
  }
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      store_floats<float>(acc[t][v], sums, t * kSumsStride + v * kLanes);
    }
  }
}

// A last group of one or two tokens takes a wider strip, or each FMA would wait out the latency of
// the one before.
constexpr int kFewVectors = std::min<int>(4, kPanel / kLanes);
constexpr int64_t kFewNr = kFewVectors * kLanes;

int64_t few_of(int64_t tokens) { return tokens % kMr <= 2 ? tokens % kMr : 0; }

/// All groups by one micro-panel. prepare(column) comes before the first use of each strip.
template <class Weights, class Prepare>
void multiply_micro_panel(const BlockProduct& p, const MicroPanel& b, Weights weights,
                          Prefetcher& prefetcher, const Prepare& prepare) {
  const int64_t few = few_of(p.tokens);
  const int64_t many = p.tokens - few;
  for (int64_t column = 0; column < kPanel; column += kNr) {
    prepare(column);
    for (int64_t t = 0; t < many; t += kMr) {
      auto multiply = micro_kernel<kMr, kNrVectors, Weights>;
      if (many - t <= 2 * kMr / 3) {
        multiply = many - t <= 4 ? micro_kernel<4, kNrVectors, Weights>
                                 : micro_kernel<2 * kMr / 3, kNrVectors, Weights>;
      }
      multiply(p, b, weights, t, column, prefetcher);
    }
  }
  for (int64_t column = 0; few > 0 && column < kPanel; column += kFewNr) {
    const auto multiply =
        few == 1 ? micro_kernel<1, kFewVectors, Weights> : micro_kernel<2, kFewVectors, Weights>;
    multiply(p, b, weights, many, column, prefetcher);
  }
}

/// Up to this many tokens, each group widens B in registers. More share a widened buffer.
template <class Weight>
constexpr int64_t direct_tokens() {
  if (std::is_same_v<Weight, float>) return INT64_MAX;
  if (std::is_same_v<Weight, Bf16>) return int64_t{12} * kMr;
  return int64_t{std::is_same_v<Weight, F16> ? 3 : 1} * kMr;
}

template <class Weight>
void macro_kernel(const BlockProduct& p) {
  const bool direct = p.tokens <= direct_tokens<Weight>();
  const int64_t few = few_of(p.tokens);
  const int64_t passes = kPanel / kNr * (ceil_div(p.tokens - few, kMr) + (direct ? 0 : 1)) +
                         (few > 0 ? kPanel / kFewNr : 0);
  for_each_micro_panel(p, kKcSteps, passes, [&](const MicroPanel& b, Prefetcher& prefetcher) {
    const PackedB<Weight> stored{b.weights, b.scales};
    if (direct) return multiply_micro_panel(p, b, stored, prefetcher, [](int64_t /*column*/) {});
    const WidenedB wide{static_cast<float*>(p.buffer)};
    multiply_micro_panel(p, b, wide, prefetcher, [&](int64_t column) {
      widen_strip(stored, b.steps, column, wide, prefetcher);
    });
  });
}

void multiply(const BlockProduct& p) {
  switch (p.weight_type) {
    case DType::kBf16: return macro_kernel<Bf16>(p);
    case DType::kF16: return macro_kernel<F16>(p);
    case DType::kE4M3: return macro_kernel<E4M3>(p);
    default: return macro_kernel<float>(p);
  }
}

ProductKernel kernel() { return {DType::kF32, kMr, &multiply}; }

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
engram::cpu::ProductKernel engram::cpu::fma_product(Isa isa) {
  return ENGRAM_FOR_ISA(isa, kernel)();
}
#endif
