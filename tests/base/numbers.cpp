#include "base/numbers.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace engram {
namespace {

/// The textbook value of a finite code.
double value_of(uint32_t code, int exponent_bits, int mantissa_bits, int bias) {
  const uint32_t mantissa = code & ((1U << mantissa_bits) - 1);
  const auto exponent = static_cast<int>((code >> mantissa_bits) & ((1U << exponent_bits) - 1));
  const double fraction = std::ldexp(mantissa, -mantissa_bits);
  const double magnitude =
      exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  return (code >> (exponent_bits + mantissa_bits)) != 0 ? -magnitude : magnitude;
}

template <class T>
T with_bits(uint32_t code) {
  return {static_cast<decltype(T::bits)>(code)};
}

/// Every code up to `largest` comes back, and a value between two goes to the nearer or even one.
template <class T>
void expect_nearest_even(uint32_t largest) {
  constexpr uint32_t kSign = 1U << (8 * sizeof(T) - 1);
  for (uint32_t code = 0; code < largest; ++code) {
    const float low = to_float(with_bits<T>(code));
    const float high = to_float(with_bits<T>(code + 1));
    const auto middle = static_cast<float>((double{low} + high) / 2);
    ASSERT_EQ(from_float<T>(low).bits, code);
    ASSERT_EQ(from_float<T>(-high).bits, (code + 1) | kSign);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, low)).bits, code);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, high)).bits, code + 1);
    ASSERT_EQ(from_float<T>(middle).bits, code + code % 2);
  }
  EXPECT_TRUE(std::isnan(to_float(from_float<T>(bit_cast<float>(kInfinityBits + 1)))));
}

TEST(Numbers, EveryFloat16CodeDecodes) {
  for (uint32_t code = 0; code < 0x10000; ++code) {
    const float value = to_float(with_bits<F16>(code));
    ASSERT_EQ(std::signbit(value), code >= 0x8000);
    if ((code & 0x7C00) != 0x7C00) {
      ASSERT_EQ(value, value_of(code, 5, 10, 15));
    } else {
      ASSERT_TRUE((code & 0x3FF) == 0 ? std::isinf(value) : std::isnan(value));
    }
  }
}

TEST(Numbers, EveryScaleCodeIsAPowerOfTwo) {
  for (int code = 0; code < 255; ++code) {
    ASSERT_EQ(to_float(with_bits<E8M0>(code)), std::ldexp(1.0, code - 127));
  }
  EXPECT_TRUE(std::isnan(to_float(E8M0{255})));
}

TEST(Numbers, EncodingRoundsToNearestEven) {
  expect_nearest_even<Bf16>(0x7F7F);
  expect_nearest_even<F16>(0x7BFF);
  expect_nearest_even<E4M3>(0x7E);
}

TEST(Numbers, Float16OverflowsAndFloat8Saturates) {
  EXPECT_EQ(to_float(from_float<F16>(65519.0F)), 65504.0F);
  EXPECT_EQ(to_float(from_float<F16>(-65520.0F)), -INFINITY);
  EXPECT_EQ(to_float(from_float<E4M3>(1e9F)), 448.0F);
}

}  // namespace
}  // namespace engram
