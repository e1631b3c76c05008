// Floating-point formats. Every code decodes exactly; encoding rounds to nearest, ties to even.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "base/dtype.hpp"

namespace engram {

struct Bf16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};
struct E4M3 {
  uint8_t bits;
};
struct E4M3Fnuz {
  uint8_t bits;
};
struct E5M2 {
  uint8_t bits;
};
struct E5M2Fnuz {
  uint8_t bits;
};
struct E8M0 {
  uint8_t bits;
};
struct E2M1 {
  uint8_t bits;
};  // the low nibble

constexpr uint32_t kNanBits = 0x7FC00000;
constexpr uint32_t kInfinityBits = 0x7F800000;

/// A finite code of a small format. No step makes a float32 subnormal, so the result is the same
/// in a process that flushes them to zero.
template <int kExponentBits, int kMantissaBits, int kBias>
ENGRAM_HD float decode_finite(uint32_t code) {
  constexpr int kMagnitudeBits = kExponentBits + kMantissaBits;
  constexpr uint32_t kSmallestStep = uint32_t{127 + 1 - kBias - kMantissaBits} << 23;
  const uint32_t magnitude = code & ((1U << kMagnitudeBits) - 1);
  const float value =
      magnitude < (1U << kMantissaBits)
          ? static_cast<float>(magnitude) * bit_cast<float>(kSmallestStep)
          : bit_cast<float>((magnitude << (23 - kMantissaBits)) + (uint32_t{127 - kBias} << 23));
  return ((code >> kMagnitudeBits) & 1) != 0 ? -value : value;
}

ENGRAM_HD float to_float(float x) { return x; }
ENGRAM_HD float to_float(Bf16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

ENGRAM_HD float to_float(F16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  if ((x.bits & 0x7C00) != 0x7C00) return decode_finite<5, 10, 15>(x.bits);
  return bit_cast<float>(((x.bits & 0x8000U) << 16) | kInfinityBits | ((x.bits & 0x3FFU) << 13));
#endif
}

ENGRAM_HD float to_float(E4M3 x) {
  return (x.bits & 0x7F) == 0x7F ? bit_cast<float>(kNanBits) : decode_finite<4, 3, 7>(x.bits);
}

ENGRAM_HD float to_float(E4M3Fnuz x) {
  return x.bits == 0x80 ? bit_cast<float>(kNanBits) : decode_finite<4, 3, 8>(x.bits);
}

ENGRAM_HD float to_float(E5M2 x) { return to_float(F16{static_cast<uint16_t>(x.bits << 8)}); }

ENGRAM_HD float to_float(E5M2Fnuz x) {
  return x.bits == 0x80 ? bit_cast<float>(kNanBits) : decode_finite<5, 2, 16>(x.bits);
}

ENGRAM_HD float to_float(E8M0 x) {
  if (x.bits == 0xFF) return bit_cast<float>(kNanBits);
  return bit_cast<float>(x.bits == 0 ? 1U << 22 : uint32_t{x.bits} << 23);  // code 0 is 2^-127
}

ENGRAM_HD float to_float(E2M1 x) { return decode_finite<2, 1, 1>(x.bits); }

template <class T>
ENGRAM_HD T from_float(float x);

template <>
ENGRAM_HD float from_float<float>(float x) {
  return x;
}

template <>
ENGRAM_HD Bf16 from_float<Bf16>(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const auto bits = bit_cast<uint32_t>(x);
  if ((bits & 0x7FFFFFFF) > kInfinityBits) return {static_cast<uint16_t>((bits >> 16) | 0x40)};
  return {static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)};
#endif
}

/// The code nearest to a magnitude that the format can hold, given as float32 bits.
template <int kMantissaBits, int kBias>
ENGRAM_HD uint32_t encode_magnitude(uint32_t bits) {
  constexpr int kDropped = 23 - kMantissaBits;
  if (bits < uint32_t{127 + 1 - kBias} << 23) {
    // The last place of this float is the format's smallest step, so the addition does the
    // rounding.
    constexpr uint32_t kAligner = uint32_t{127 + 1 - kBias + kDropped} << 23;
    return bit_cast<uint32_t>(bit_cast<float>(bits) + bit_cast<float>(kAligner)) - kAligner;
  }
  const uint32_t rebased = bits - (uint32_t{127 - kBias} << 23);
  return (rebased + (1U << (kDropped - 1)) - 1 + ((rebased >> kDropped) & 1)) >> kDropped;
}

template <>
ENGRAM_HD F16 from_float<F16>(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const auto bits = bit_cast<uint32_t>(x);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > kInfinityBits) return {static_cast<uint16_t>(sign | 0x7E00)};
  if (magnitude >= bit_cast<uint32_t>(65520.0F)) return {static_cast<uint16_t>(sign | 0x7C00)};
  return {static_cast<uint16_t>(sign | encode_magnitude<10, 15>(magnitude))};
#endif
}

/// Saturates at 448: the format has no infinity.
template <>
ENGRAM_HD E4M3 from_float<E4M3>(float x) {
  const auto bits = bit_cast<uint32_t>(x);
  const uint32_t sign = (bits >> 24) & 0x80;
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > kInfinityBits) return {static_cast<uint8_t>(sign | 0x7F)};
  if (magnitude >= bit_cast<uint32_t>(448.0F)) return {static_cast<uint8_t>(sign | 0x7E)};
  return {static_cast<uint8_t>(sign | encode_magnitude<3, 7>(magnitude))};
}

template <class T>
ENGRAM_HD float load_element(const void* array, int64_t i) {
  return to_float(load<T>(static_cast<const uint8_t*>(array) + i * int64_t{sizeof(T)}));
}

/// Element i of an array of activations or scales, whose type is known only at run time.
ENGRAM_HD float load_float(DType dtype, const void* array, int64_t i) {
  switch (dtype) {
    case DType::kBf16: return load_element<Bf16>(array, i);
    case DType::kF16: return load_element<F16>(array, i);
    case DType::kE4M3: return load_element<E4M3>(array, i);
    case DType::kE8M0: return load_element<E8M0>(array, i);
    default: return load_element<float>(array, i);
  }
}

/// Writes element i of a float32, bfloat16 or float16 array. Not for kernels: CUDA 13.0's
/// assembler turns the store of a freshly rounded number's low byte into a conversion to an
/// integer.
inline void store_float(DType dtype, void* array, int64_t i, float value) {
  uint8_t* to = static_cast<uint8_t*>(array) + bytes_of(dtype, i);
  switch (dtype) {
    case DType::kBf16: return store(to, from_float<Bf16>(value));
    case DType::kF16: return store(to, from_float<F16>(value));
    default: return store(to, value);
  }
}

/// Calls `visit` with a value of the C++ type of a float32, bfloat16 or float16 dtype.
template <class Visit>
decltype(auto) with_activation(DType dtype, Visit&& visit) {
  if (dtype == DType::kBf16) return visit(Bf16{});
  if (dtype == DType::kF16) return visit(F16{});
  return visit(float{});
}

/// Code i of a little-endian stream of codes of up to 8 bits. Reads no byte past that code.
ENGRAM_HD uint32_t packed_code(const uint8_t* codes, int bits, int64_t i) {
  const int64_t first = i * bits;
  const auto shift = static_cast<int>(first & 7);
  uint32_t window = codes[first >> 3];
  if (shift + bits > 8) window |= uint32_t{codes[(first >> 3) + 1]} << 8;
  return (window >> shift) & ((1U << bits) - 1);
}

}  // namespace engram
