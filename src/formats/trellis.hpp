// EXL3's trellis code. A row is a float16 scale and a ring of codes of 1 to 8 bits. The codes up to
// a position, with the newest lowest, make its 16-bit state, and a hash of that is its value.
#pragma once

#include "formats/row_format.hpp"

namespace engram::trellis {

constexpr int kStateBits = 16;
constexpr uint32_t kStates = 1U << kStateBits;
constexpr int kScaleBytes = 2;

// The codebook that exllamav3 calls mul1: the sum of the four bytes of a product, which is nearly
// normal, is brought to a mean of 0 and a deviation of 1, and rounded to float16.
constexpr uint32_t kMultiplier = 0x83DCD12D;
constexpr float kStep = 0x1.BB8p-8F;
constexpr float kLeast = 1024 * kStep - 10.3828125F;  // exact, as is kLeast + sum * kStep

ENGRAM_HD float value_of(uint32_t state) {
  const uint32_t product = state * kMultiplier;
#ifdef __CUDA_ARCH__
  const uint32_t sum = __dp4a(product, 0x01010101U, 0U);
#else
  const uint32_t pairs = (product & 0x00FF00FF) + (product >> 8 & 0x00FF00FF);
  const uint32_t sum = (pairs + (pairs >> 16)) & 0xFFFF;
#endif
  return to_float(from_float<F16>(fmaf(static_cast<float>(sum), kStep, kLeast)));
}

/// The codes that have a part in one state.
ENGRAM_HD constexpr int codes_in_state(int bits) { return (kStateBits + bits - 1) / bits; }

ENGRAM_HD uint32_t next_state(uint32_t state, int bits, uint32_t code) {
  return (state << bits | code) % kStates;
}

/// Which of the rising `offsets` is the last that is at most `id`; or else the first.
ENGRAM_HD int head_of(const int64_t* offsets, int heads, int64_t id) {
  int head = 0;
  for (; heads > 1; heads -= heads / 2) head += offsets[head + heads / 2] <= id ? heads / 2 : 0;
  return head;
}

/// What is added to a row. The constants are each head's bias in float32, and then its offset.
ENGRAM_HD const float* bias_of(const RowFormat& f, int64_t id) {
  const auto heads = static_cast<int>(static_cast<uint32_t>(f.constant_bytes) / (4U * f.width + 8));
  const auto* biases = f.constants.as<float>();
  const auto* offsets = reinterpret_cast<const int64_t*>(biases + int64_t{heads} * f.width);
  return biases + int64_t{head_of(offsets, heads, id)} * f.width;
}

}  // namespace engram::trellis
