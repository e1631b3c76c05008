// Vectors of float32, and their loads from and stores to arrays of every activation type.
// Compiled once for each target.
#if defined(ENGRAM_CPU_VECTORS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ENGRAM_CPU_VECTORS_INL
#undef ENGRAM_CPU_VECTORS_INL
#else
#define ENGRAM_CPU_VECTORS_INL
#endif

#include <hwy/highway.h>

#include "base/numbers.hpp"

// Whether the target has byte shuffles, fused multiply-adds and IEEE conversions of float16.
// Where it does not, Highway's stand-ins are not exact, and the scalar code of math/ is used.
#undef ENGRAM_FULL_VECTORS
#define ENGRAM_FULL_VECTORS (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64)

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;
constexpr FloatTag kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

/// As many lanes of T as there are floats in a vector.
template <class T>
constexpr hn::Rebind<T, FloatTag> kLanesOf;
template <class T>
using LanesOf = hn::Vec<hn::Rebind<T, FloatTag>>;

HWY_INLINE Floats splat(float x) { return hn::Set(kFloats, x); }
HWY_INLINE LanesOf<uint32_t> splat_bits(uint32_t x) { return hn::Set(kLanesOf<uint32_t>, x); }
HWY_INLINE float sum_lanes(Floats v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }

template <class T>
HWY_INLINE LanesOf<T> load_lanes(const void* from) {
  return hn::LoadU(kLanesOf<T>, static_cast<const T*>(from));
}

HWY_INLINE Floats from_float16_bits(LanesOf<uint16_t> bits) {
#if ENGRAM_FULL_VECTORS
  return hn::PromoteTo(kFloats, hn::BitCast(kLanesOf<hwy::float16_t>, bits));
#else
  uint16_t codes[kLanes];
  float values[kLanes];
  hn::StoreU(bits, kLanesOf<uint16_t>, codes);
  for (int64_t i = 0; i < kLanes; ++i) values[i] = to_float(F16{codes[i]});
  return load_lanes<float>(values);
#endif
}

HWY_INLINE LanesOf<uint16_t> to_float16_bits(Floats v) {
#if ENGRAM_FULL_VECTORS
  return hn::BitCast(kLanesOf<uint16_t>, hn::DemoteTo(kLanesOf<hwy::float16_t>, v));
#else
  float values[kLanes];
  uint16_t codes[kLanes];
  hn::StoreU(v, kFloats, values);
  for (int64_t i = 0; i < kLanes; ++i) codes[i] = from_float<F16>(values[i]).bits;
  return load_lanes<uint16_t>(codes);
#endif
}

/// Rounds as from_float<Bf16> does. Highway's own conversion truncates.
HWY_INLINE LanesOf<uint16_t> to_bfloat16_bits(Floats v) {
  const auto bits = hn::BitCast(kLanesOf<uint32_t>, v);
  const auto rounded = bits + splat_bits(0x7FFF) + (hn::ShiftRight<16>(bits) & splat_bits(1));
  const auto is_nan = hn::RebindMask(kLanesOf<uint32_t>, hn::IsNaN(v));
  const auto high = hn::ShiftRight<16>(hn::IfThenElse(is_nan, bits | splat_bits(1 << 22), rounded));
  return hn::DemoteTo(kLanesOf<uint16_t>, hn::BitCast(kLanesOf<int32_t>, high));
}

/// The e4m3 codes in the high bytes, over 256; the NaN codes come out as 480 / 256. One place
/// further right, their exponent and mantissa are those of a float16, subnormals included.
HWY_INLINE Floats from_e4m3_over_256(LanesOf<int16_t> codes) {
  const auto shifted = hn::BitCast(kLanesOf<uint16_t>, hn::ShiftRight<1>(codes));
  return from_float16_bits(shifted & hn::Set(kLanesOf<uint16_t>, 0xBF80));
}

template <class T>
HWY_INLINE Floats splat_element(T x) {
  if constexpr (std::is_same_v<T, F16>) {
    return from_float16_bits(hn::Set(kLanesOf<uint16_t>, x.bits));
  } else {
    return splat(to_float(x));
  }
}

/// How many elements a load or a store has: a vector's worth, or else an int64_t below that.
struct Whole {};

/// From element i on of an array of T, at any alignment.
template <class T>
HWY_INLINE Floats load_floats(const void* array, int64_t i, Whole /*count*/ = {}) {
  const void* from = static_cast<const uint8_t*>(array) + i * int64_t{sizeof(T)};
  if constexpr (std::is_same_v<T, Bf16>) {
    const auto bits = hn::PromoteTo(kLanesOf<uint32_t>, load_lanes<uint16_t>(from));
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
  } else if constexpr (std::is_same_v<T, F16>) {
    return from_float16_bits(load_lanes<uint16_t>(from));
  } else {
    return load_lanes<float>(from);
  }
}

/// The other lanes are zero.
template <class T>
HWY_INLINE Floats load_floats(const void* array, int64_t i, int64_t count) {
  T copy[kLanes] = {};
  memcpy(copy, static_cast<const uint8_t*>(array) + i * int64_t{sizeof(T)}, count * sizeof(T));
  return load_floats<T>(copy, 0);
}

/// The type of a lane that holds an element of T.
template <class T>
using LaneOf = std::conditional_t<std::is_same_v<T, float>, float, uint16_t>;

template <class T>
HWY_INLINE LanesOf<LaneOf<T>> to_lanes(Floats v) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return to_bfloat16_bits(v);
  } else if constexpr (std::is_same_v<T, F16>) {
    return to_float16_bits(v);
  } else {
    return v;
  }
}

template <class T>
HWY_INLINE void store_floats(Floats v, void* array, int64_t i, Whole /*count*/ = {}) {
  hn::StoreU(to_lanes<T>(v), kLanesOf<LaneOf<T>>, static_cast<LaneOf<T>*>(array) + i);
}

template <class T>
HWY_INLINE void store_floats(Floats v, void* array, int64_t i, int64_t count) {
  T copy[kLanes];
  store_floats<T>(v, copy, 0);
  memcpy(static_cast<T*>(array) + i, copy, count * sizeof(T));
}

/// Calls body(i, count) for each vector of `size` elements. The last, short one takes the same
/// arithmetic, so no result depends on where an element lies.
template <class Body>
HWY_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, Whole{});
  if (i < size) body(i, size - i);
}

}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
