// The table formats that we write.
#pragma once

#include <algorithm>
#include <string_view>

#include "formats/rows.hpp"

namespace engram {

/// "bf16", "fp8", "mxfp8", "nvfp4" or "mxfp4", with a tensor scale of 1.
RowFormat format_named(std::string_view name, int32_t width);

bool has_tensor_scale(const RowFormat& format);

/// Not finite if any of the values is not. Magnitudes are in the order of their bits, and a maximum
/// of integers vectorises.
inline float largest_magnitude(const float* values, int count) {
  int32_t top = 0;
  for (int i = 0; i < count; ++i) top = std::max(top, bit_cast<int32_t>(values[i]) & INT32_MAX);
  return bit_cast<float>(top);
}

/// Sets the tensor scale so that the largest magnitude in the table gets the largest code.
void fit_tensor_scale(RowFormat& format, float largest);

/// Rounds finite values to the nearest code, ties to even. `format` comes from format_named().
void encode_row(const RowFormat& format, const float* values, uint8_t* codes, uint8_t* scales);

}  // namespace engram
