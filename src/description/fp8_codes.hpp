// Loops over e4m3 codes that quantize stored FP8 anew, several times as fast as through float32.
#pragma once

#include <cstdint>
#include <span>

namespace engram {

/// The value of each code.
std::span<const float> fp8_values();

/// The smallest power of two, from 2^-100 on, that brings `largest` within the codes' range.
float fp8_scale_for(float largest);

/// Of the codes' values. NaN if one is.
float largest_fp8_magnitude(std::span<const uint8_t> codes);

/// Writes the code that is nearest to each code's value times `factor`, as from_float() rounds.
/// Zeros may have any scale, so they stay zeros under a factor that has overflowed.
void rescale_fp8(std::span<const uint8_t> codes, float factor, uint8_t* out);

}  // namespace engram
