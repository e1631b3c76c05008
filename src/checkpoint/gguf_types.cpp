#include "checkpoint/gguf_types.hpp"

#include <algorithm>

namespace engram {
namespace {

float half_at(const uint8_t* block, int offset) { return load_element<F16>(block + offset, 0); }

/// Field i of an array in which each run of `run` bytes holds the lowest `bits` bits of its bytes
/// first, then the next `bits`, and so on.
int striped(const uint8_t* bytes, int run, int bits, int i) {
  const int per_run = run * 8 / bits;
  return (bytes[i / per_run * run + i % run] >> (i % per_run / run * bits)) & ((1 << bits) - 1);
}

float scaled(float step, int factor, int code) {
  return step * static_cast<float>(factor) * static_cast<float>(code);
}

// 16 bytes of 4-bit scales and minimums, 64 of codes, two halves.
float q2_k(const uint8_t* b, int i) {
  const int pair = b[i / 16];
  return scaled(half_at(b, 80), pair & 15, striped(b + 16, 32, 2, i)) -
         scaled(half_at(b, 82), pair >> 4, 1);
}

// 32 bytes of third bits, 64 of codes, 12 of 6-bit scales, a half.
float q3_k(const uint8_t* b, int i) {
  const int factor = striped(b + 96, 8, 4, i / 16) + 16 * striped(b + 104, 4, 2, i / 16) - 32;
  return scaled(half_at(b, 108), factor, striped(b + 32, 32, 2, i) + 4 * striped(b, 32, 1, i) - 4);
}

// Q4_K and Q5_K begin with two halves and 12 bytes of 6-bit scales and minimums.
float with_minimum(const uint8_t* b, int i, int code) {
  const int j = i / 32;
  const auto six_bits = [&](int which) {
    const int first = b[4 + 4 * which + j % 4];
    return j < 4 ? first & 63 : striped(b + 12, 4, 4, j % 4 + 4 * which) + 16 * (first >> 6);
  };
  return scaled(half_at(b, 0), six_bits(0), code) - scaled(half_at(b, 2), six_bits(1), 1);
}

float q4_k(const uint8_t* b, int i) { return with_minimum(b, i, striped(b + 16, 32, 4, i)); }

float q5_k(const uint8_t* b, int i) {
  return with_minimum(b, i, striped(b + 48, 32, 4, i) + 16 * striped(b + 16, 32, 1, i));
}

// 128 bytes of low nibbles, 64 of high bits, 16 signed scales, a half.
float q6_k(const uint8_t* b, int i) {
  const int code = striped(b, 64, 4, i) + 16 * striped(b + 128, 32, 2, i) - 32;
  return scaled(half_at(b, 208), static_cast<int8_t>(b[192 + i / 16]), code);
}

int iq4_level(int code) {
  const uint64_t levels = code < 8 ? GgufIq4NlBlock::kLowLevels : GgufIq4NlBlock::kHighLevels;
  return static_cast<int8_t>(levels >> (8 * (code & 7)));
}

// A half, 2 bytes of the scales' high bits, 4 of their low ones, 128 of codes.
float iq4_xs(const uint8_t* b, int i) {
  const int factor = striped(b + 4, 1, 4, i / 32) + 16 * striped(b + 2, 1, 2, i / 32) - 32;
  return scaled(half_at(b, 0), factor, iq4_level(striped(b + 8, 16, 4, i)));
}

// Runs of 32, 16 and 4 bytes, each byte a base-3 fraction of up to five digits; then a half.
float tq1_0(const uint8_t* b, int i) {
  constexpr int kPowers[] = {1, 3, 9, 27, 81};
  int run = 32;
  const uint8_t* codes = b;
  for (const int next : {16, 4}) {
    if (i < 5 * run) break;
    i -= 5 * run;
    codes += run;
    run = next;
  }
  return scaled(half_at(b, 52), 1, ((codes[i % run] * kPowers[i / run]) & 255) * 3 / 256 - 1);
}

float tq2_0(const uint8_t* b, int i) { return scaled(half_at(b, 64), 1, striped(b, 32, 2, i) - 1); }

// Four e4m3 scales, of which the NaN means zero, and 32 bytes of codes.
float nvfp4(const uint8_t* b, int i) {
  const auto scale = static_cast<uint8_t>(b[i / 16] & 0x7F);
  const E2M1 code{static_cast<uint8_t>(striped(b + 4, 8, 4, i))};
  return scale == 0x7F ? 0 : to_float(E4M3{scale}) * to_float(code);
}

template <int kElements, float (*kElement)(const uint8_t*, int)>
void decode(const uint8_t* block, float* __restrict out) {
  for (int i = 0; i < kElements; ++i) out[i] = kElement(block, i);
}

constexpr GgufType kTypes[] = {
    {2, "Q4_0", 32, 18, Encoding::kGgufQ4_0},
    {3, "Q4_1", 32, 20, Encoding::kGgufQ4_1},
    {6, "Q5_0", 32, 22, Encoding::kGgufQ5_0},
    {7, "Q5_1", 32, 24, Encoding::kGgufQ5_1},
    {8, "Q8_0", 32, 34, Encoding::kGgufQ8_0},
    {20, "IQ4_NL", 32, 18, Encoding::kGgufIq4Nl},
    {39, "MXFP4", 32, 17, Encoding::kGgufMxfp4},
    {10, "Q2_K", 256, 84, {}, decode<256, q2_k>},
    {11, "Q3_K", 256, 110, {}, decode<256, q3_k>},
    {12, "Q4_K", 256, 144, {}, decode<256, q4_k>},
    {13, "Q5_K", 256, 176, {}, decode<256, q5_k>},
    {14, "Q6_K", 256, 210, {}, decode<256, q6_k>},
    {23, "IQ4_XS", 256, 136, {}, decode<256, iq4_xs>},
    {34, "TQ1_0", 256, 54, {}, decode<256, tq1_0>},
    {35, "TQ2_0", 256, 66, {}, decode<256, tq2_0>},
    {40, "NVFP4", 64, 36, {}, decode<64, nvfp4>},
    // These index ggml's codebooks.
    {16, "IQ2_XXS"},
    {17, "IQ2_XS"},
    {18, "IQ3_XXS"},
    {19, "IQ1_S"},
    {21, "IQ3_S"},
    {22, "IQ2_S"},
    {29, "IQ1_M"},
};

template <class Matches>
const GgufType* find(const Matches& matches) {
  const auto* found = std::find_if(std::begin(kTypes), std::end(kTypes), matches);
  return found == std::end(kTypes) ? nullptr : found;
}

}  // namespace

const GgufType* gguf_type_numbered(uint32_t number) {
  return find([&](const GgufType& type) { return type.number == number; });
}

const GgufType* gguf_type_named(std::string_view name) {
  return find([&](const GgufType& type) { return type.name == name; });
}

const GgufType* gguf_type_of(Encoding encoding) {
  return find([&](const GgufType& type) { return type.encoding == encoding; });
}

}  // namespace engram
