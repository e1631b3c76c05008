// What the encoders of floating-point codes have in common. The loops are written for the compiler
// to vectorise; see this part's CMakeLists.txt.
#pragma once

#include <algorithm>

#include "formats/row_format.hpp"

namespace engram {

constexpr float kLargestFp8 = 448;

/// Not finite if any of the values is not. Magnitudes are in the order of their bits, and a maximum
/// of integers vectorises.
inline float largest_magnitude(const float* values, int count) {
  int32_t top = 0;
  for (int i = 0; i < count; ++i) top = std::max(top, bit_cast<int32_t>(values[i]) & INT32_MAX);
  return bit_cast<float>(top);
}

/// The e4m3 code of each value over `step`.
void encode_fp8(const float* values, int count, float step, uint8_t* codes);

/// The most elements that scale_groups() takes.
constexpr int kScaledSpan = 256;

/// For whole groups of 16 elements or more, with e8m0 or e4m3 scales. Writes the scale that brings
/// each group within `largest_code`, and each value over its scale.
void scale_groups(const RowFormat& format, float largest_code, const float* values, int count,
                  uint8_t* scales, float* quotients);

}  // namespace engram
