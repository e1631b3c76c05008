#include "formats/quantize.hpp"

#include <cfloat>

namespace engram {
namespace {

/// The smallest power of two that is at least x, so that no element of the group is clipped. It is
/// never 2^-127, which a process that flushes subnormals would read as zero.
E8M0 power_above(float x) {
  const uint32_t exponent = (bit_cast<uint32_t>(x) + 0x7FFFFF) >> 23;
  return {static_cast<uint8_t>(clamp(exponent, 1, 254))};
}

/// Writes a group's scale, and returns what its elements are to be divided by.
float encode_scale(const RowFormat& format, float step, uint8_t& scale) {
  if (format.scale_type == DType::kE8M0) {
    scale = power_above(step).bits;
    return to_float(E8M0{scale});
  }
  scale = std::max<uint8_t>(from_float<E4M3>(step / format.scale).bits, 1);
  return std::max(to_float(E4M3{scale}) * format.scale, FLT_MIN);
}

}  // namespace

void encode_fp8(const float* values, int count, float step, uint8_t* __restrict codes) {
  for (int i = 0; i < count; ++i) codes[i] = from_float<E4M3>(values[i] / step).bits;
}

// Each step is done for all groups before the next, since within one group they wait for each
// other.
void scale_groups(const RowFormat& format, float largest_code, const float* values, int count,
                  uint8_t* __restrict scales, float* __restrict quotients) {
  const int group = format.group;
  const auto groups = static_cast<int>(ceil_div(count, group));
  const auto size_of = [&](int g) { return std::min(group, count - g * group); };
  float steps[kScaledSpan / 16];
  for (int g = 0; g < groups; ++g) steps[g] = largest_magnitude(values + g * group, size_of(g));
  for (int g = 0; g < groups; ++g)
    steps[g] = encode_scale(format, steps[g] / largest_code, scales[g]);
  for (int g = 0; g < groups; ++g) {
    for (int i = g * group, end = i + size_of(g); i < end; ++i) quotients[i] = values[i] / steps[g];
  }
}

}  // namespace engram
