// The convolution's activation, for the layer and for the operator. Compiled once for each target.
#if defined(ENGRAM_CPU_SILU_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ENGRAM_CPU_SILU_INL
#undef ENGRAM_CPU_SILU_INL
#else
#define ENGRAM_CPU_SILU_INL
#endif

#include <algorithm>

#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {

/// x / (1 + e^-x), within a few units in the last place of e^-x's argument.
HWY_INLINE Floats silu_of(Floats x) {
  // e^-x = 2^n * 2^f, with n whole and f within a half of zero. At n = 128 the power is infinite.
  const Floats t = hn::Min(hn::Max(x * splat(-1.44269504F), splat(-126.0F)), splat(128.0F));
  const Floats rounder = splat(12582912.0F + 127.0F);  // leaves n + 127 in the lowest bits
  const Floats biased = t + rounder;
  const Floats f = t - (biased - rounder);
  const Floats power =
      hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kLanesOf<uint32_t>, biased)));
  Floats p = hn::MulAdd(f, splat(1.32647272e-3F), splat(9.67151263e-3F));
  p = hn::MulAdd(f, p, splat(5.55073374e-2F));
  p = hn::MulAdd(f, p, splat(2.40222421e-1F));
  p = hn::MulAdd(f, p, splat(6.93146978e-1F));
  p = hn::MulAdd(f, p, splat(1.0F));
  return x / hn::MulAdd(p, power, splat(1.0F));
}

/// For each vector of `size` elements, calls finish(i, count, y), where y is sum(i, count) or the
/// silu of that. Each of the three steps is a loop of its own over a short stretch: together they
/// are so long a chain that the processor would overlap few vectors, and take 40% longer.
template <class Sum, class Finish>
HWY_INLINE void for_each_activated(int64_t size, bool silu, const Sum& sum, const Finish& finish) {
  constexpr int64_t kStretch = 256;
  HWY_ALIGN float values[kStretch];
  for (int64_t first = 0; first < size; first += kStretch) {
    const int64_t length = std::min(kStretch, size - first);
    for_each_vector(length, [&](int64_t i, auto count) HWY_ATTR {
      store_floats<float>(sum(first + i, count), values, i);
    });
    for (int64_t i = 0; silu && i < length; i += kLanes) {
      store_floats<float>(silu_of(load_floats<float>(values, i)), values, i);
    }
    for_each_vector(length, [&](int64_t i, auto count) HWY_ATTR {
      finish(first + i, count, load_floats<float>(values, i));
    });
  }
}

}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
