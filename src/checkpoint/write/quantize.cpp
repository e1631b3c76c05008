#include "checkpoint/write/quantize.hpp"

#include <algorithm>
#include <cfloat>

#include "base/error.hpp"

namespace engram {
namespace {

constexpr float kLargestFp8 = 448;
constexpr float kLargestFp4 = 6;

/// Counts the midpoints between 0, 0.5, 1, 1.5, 2, 3, 4 and 6 that x is past; a tie goes to the
/// even code. Unlike branches, this costs the same for random values.
int encode_fp4(float x) {
  const float m = std::abs(x);
  const int code = int{m > 0.25F} + int{m >= 0.75F} + int{m > 1.25F} + int{m >= 1.75F} +
                   int{m > 2.5F} + int{m >= 3.5F} + int{m > 5.0F};
  return code | static_cast<int>(bit_cast<uint32_t>(x) >> 31 << 3);
}

/// The smallest power of two that is at least x, so that no element of the block is clipped. It is
/// never 2^-127, which a process that flushes subnormals would read as zero.
E8M0 power_above(float x) {
  const uint32_t exponent = (bit_cast<uint32_t>(x) + 0x7FFFFF) >> 23;
  return {static_cast<uint8_t>(clamp(exponent, 1, 254))};
}

/// Writes a block's scale, and returns what its elements are to be divided by.
float encode_scale(const RowFormat& format, float largest, uint8_t& scale) {
  const float step =
      largest / (format.encoding == Encoding::kFp4Blocks ? kLargestFp4 : kLargestFp8);
  if (format.scale_type == DType::kE8M0) {
    scale = power_above(step).bits;
    return to_float(E8M0{scale});
  }
  scale = std::max<uint8_t>(from_float<E4M3>(step / format.scale).bits, 1);
  return std::max(to_float(E4M3{scale}) * format.scale, FLT_MIN);
}

// The loops below are written for the compiler to vectorise; see this part's CMakeLists.txt.

void encode_fp8(const float* values, int count, float step, uint8_t* __restrict codes) {
  for (int i = 0; i < count; ++i) codes[i] = from_float<E4M3>(values[i] / step).bits;
}

constexpr int kSpan = 256;  // whole groups, of 16 elements or more

/// Up to kSpan elements. Each step is done for all groups before the next, since within one group
/// they wait for each other.
void encode_span(const RowFormat& format, const float* values, int count, uint8_t* __restrict codes,
                 uint8_t* __restrict scales) {
  const int group = format.group;
  const auto groups = static_cast<int>(ceil_div(count, group));
  const auto size_of = [&](int g) { return std::min(group, count - g * group); };
  float steps[kSpan / 16];
  for (int g = 0; g < groups; ++g) steps[g] = largest_magnitude(values + g * group, size_of(g));
  for (int g = 0; g < groups; ++g) steps[g] = encode_scale(format, steps[g], scales[g]);
  float quotients[kSpan];
  for (int g = 0; g < groups; ++g) {
    for (int i = g * group, end = i + size_of(g); i < end; ++i) quotients[i] = values[i] / steps[g];
  }
  if (format.encoding != Encoding::kFp4Blocks) return encode_fp8(quotients, count, 1, codes);
  int nibbles[kSpan];
  for (int i = 0; i < count; ++i) nibbles[i] = encode_fp4(quotients[i]);
  for (int i = 0; i < count / 2; ++i) codes[i] = nibbles[2 * i] | nibbles[2 * i + 1] << 4;
}

}  // namespace

RowFormat format_named(std::string_view name, int32_t width) {
  for (const RowFormat& format :
       {RowFormat{Encoding::kBf16, width}, RowFormat{Encoding::kFp8, width},
        RowFormat{Encoding::kFp8Blocks, width, 32, 0, DType::kE8M0},
        RowFormat{Encoding::kFp4Blocks, width, 16, 0, DType::kE4M3},
        RowFormat{Encoding::kFp4Blocks, width, 32, 0, DType::kE8M0}}) {
    if (name_of(format) != name) continue;
    if (format.encoding == Encoding::kFp4Blocks && width % 2 != 0) {
      bad_value("table_type: {} needs rows of even width, but these have {} elements", name, width);
    }
    return format;
  }
  bad_value("table_type: '{}' is unknown; use fp8, mxfp8, nvfp4, mxfp4 or bf16", name);
}

bool has_tensor_scale(const RowFormat& format) {
  return format.encoding == Encoding::kFp8 || format.scale_type == DType::kE4M3;
}

void fit_tensor_scale(RowFormat& format, float largest) {
  if (!has_tensor_scale(format)) return;
  const float top = format.encoding == Encoding::kFp8 ? kLargestFp8 : kLargestFp8 * kLargestFp4;
  format.scale = std::max(largest / top, FLT_MIN);
}

void encode_row(const RowFormat& format, const float* values, uint8_t* codes, uint8_t* scales) {
  const int width = format.width;
  if (format.encoding == Encoding::kBf16) {
    for (int i = 0; i < width; ++i) store_float(DType::kBf16, codes, i, values[i]);
  } else if (format.encoding == Encoding::kFp8) {
    encode_fp8(values, width, format.scale, codes);
  } else {
    const int per_byte = format.encoding == Encoding::kFp4Blocks ? 2 : 1;
    for (int i = 0; i < width; i += kSpan) {
      encode_span(format, values + i, std::min(kSpan, width - i), codes + i / per_byte,
                  scales + i / format.group);
    }
  }
}

}  // namespace engram
