#include "description/fp8_codes.hpp"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "base/numbers.hpp"
#include "formats/quantize.hpp"

namespace engram {
namespace {

constexpr int kCodeCount = 256;
constexpr int kMaxShift = 32;

struct Tables {
  Tables() {
    for (int code = 0; code < kCodeCount; ++code) {
      values[code] = to_float(E4M3{static_cast<uint8_t>(code)});
      for (int shift = -kMaxShift; shift <= kMaxShift; ++shift) {
        shifted[shift + kMaxShift][code] = from_float<E4M3>(std::ldexp(values[code], shift)).bits;
      }
    }
  }

  std::array<float, kCodeCount> values;
  std::array<std::array<uint8_t, kCodeCount>, 2 * kMaxShift + 1> shifted;  // times 2^shift
};

const Tables& tables() {
  static const Tables made;
  return made;
}

}  // namespace

std::span<const float> fp8_values() { return tables().values; }

float fp8_scale_for(float largest) {
  constexpr float kSmallestScale = 0x1p-100F;
  int exponent = 0;
  std::frexp(largest / kLargestFp8, &exponent);
  const float lower = std::ldexp(1.0F, exponent - 1);
  return std::max(largest <= lower * kLargestFp8 ? lower : 2 * lower, kSmallestScale);
}

float largest_fp8_magnitude(std::span<const uint8_t> codes) {
  uint8_t largest = 0;  // without their signs, codes are in order, and NaN is the last
  for (const uint8_t code : codes) largest = std::max<uint8_t>(largest, code & 0x7F);
  return to_float(E4M3{largest});
}

void rescale_fp8(std::span<const uint8_t> codes, float factor, uint8_t* out) {
  const Tables& table = tables();
  factor = std::clamp(factor, -FLT_MAX, FLT_MAX);
  const auto bits = bit_cast<uint32_t>(factor);
  const int shift = static_cast<int>(bits >> 23) - 127;
  const bool power_of_two = (bits & 0x807FFFFF) == 0;
  if (power_of_two && std::abs(shift) <= kMaxShift) {
    for (const uint8_t code : codes) *out++ = table.shifted[shift + kMaxShift][code];
  } else {
    for (const uint8_t code : codes) *out++ = from_float<E4M3>(table.values[code] * factor).bits;
  }
}

}  // namespace engram
