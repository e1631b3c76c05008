#include "checkpoint/gguf_types.hpp"

#include <algorithm>
#include <bit>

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

// Four e4m3 scales without a sign, of which the NaN means zero, and 32 bytes of codes without -0.
float nvfp4(const uint8_t* b, int i) {
  const float scale = b[i / 16] == 0x7F ? 0 : decode_finite<4, 3, 7>(b[i / 16] & 0x7F);
  const E2M1 code{static_cast<uint8_t>(striped(b + 4, 8, 4, i))};
  return scale * (to_float(code) + 0.0F);
}

// Each of these three begins with its scale. Q8_K ends with sums of its codes.
float q1_0(const uint8_t* b, int i) {
  return scaled(half_at(b, 0), 1, 2 * striped(b + 2, 1, 1, i) - 1);
}

float q2_0(const uint8_t* b, int i) {
  return scaled(half_at(b, 0), 1, striped(b + 2, 1, 2, i) - 1);
}

float q8_k(const uint8_t* b, int i) {
  return scaled(load<float>(b), 1, static_cast<int8_t>(b[4 + i]));
}

/// In the IQ1, IQ2 and IQ3 types an index names eight or four elements at once, as an entry of one
/// of these. A run of elements shares a small scale s, which stands for the odd factor 2s + 1.
struct Codebooks {
  int8_t iq1_s[2048][8];
  int8_t iq2_xxs[256][8];
  int8_t iq2_xs[512][8];
  int8_t iq2_s[1024][8];
  int8_t iq3_xxs[256][4];
  int8_t iq3_s[512][4];
};

constexpr std::optional<Codebooks> kCodebooks{
#include "gguf/codebooks.inc"  // written by the build; empty without the gguf package
};

int word_at(const uint8_t* words, int index) { return load<uint16_t>(words + 2 * index); }

/// IQ1's entries are -1, 0 and 1, all moved up or down by an eighth.
float ternary(float step, int scale, int entry, int down, int i) {
  return scaled(step / 8, 2 * scale + 1, 8 * kCodebooks->iq1_s[entry][i % 8] + 1 - 2 * down);
}

// A half, 32 low bytes of indices, and for each 32 elements a word: four times 3 high bits of an
// index, 3 bits of scale, and the direction.
float iq1_s(const uint8_t* b, int i) {
  const int word = word_at(b + 34, i / 32);
  const int entry = b[2 + i / 8] + 256 * ((word >> (3 * (i / 8 % 4))) & 7);
  return ternary(half_at(b, 0), (word >> 12) & 7, entry, word >> 15, i);
}

// 32 low bytes of indices; 32 nibbles, each 3 high bits of one and its direction; four words, each
// four 3-bit scales and then a nibble of the half.
float iq1_m(const uint8_t* b, int i) {
  const auto nibble = [&](int k) { return word_at(b + 48, k) >> 12 << (4 * k); };
  const F16 step{static_cast<uint16_t>(nibble(0) | nibble(1) | nibble(2) | nibble(3))};
  const int scale = (word_at(b + 48, i / 64) >> (3 * (i / 16 % 4))) & 7;
  const int high = striped(b + 32, 1, 4, i / 8);
  return ternary(to_float(step), scale, b[i / 8] + 256 * (high & 7), high >> 3, i);
}

/// The entries of IQ2 and IQ3 are magnitudes. `signs` has a bit for each of eight elements.
float with_sign(float step, int scale, int magnitude, uint32_t signs, int i) {
  return scaled(step, 2 * scale + 1, magnitude * (1 - 2 * static_cast<int>((signs >> i % 8) & 1)));
}

/// Where seven signs are stored, the eighth makes the number of negative elements even.
uint32_t with_eighth_sign(uint32_t seven) { return seven | (std::popcount(seven) & 1) << 7; }

/// The XXS types have 32 bits for each 32 elements: four times seven signs, and 4 bits of scale.
float xxs(float step, const uint8_t* bits, int magnitude, int i) {
  const auto word = load<uint32_t>(bits);
  const uint32_t signs = with_eighth_sign((word >> (7 * (i / 8 % 4))) & 127);
  return with_sign(step, static_cast<int>(word >> 28), magnitude, signs, i);
}

// A half, and for each 32 elements four indices and their 32 bits.
float iq2_xxs(const uint8_t* b, int i) {
  const uint8_t* run = b + 2 + 8 * (i / 32);
  return xxs(half_at(b, 0) / 8, run + 4, kCodebooks->iq2_xxs[run[i / 8 % 4]][i % 8], i);
}

// A half, 32 words of a 9-bit index and seven signs, 8 bytes of scales.
float iq2_xs(const uint8_t* b, int i) {
  const int word = word_at(b + 2, i / 8);
  return with_sign(half_at(b, 0) / 8, striped(b + 66, 1, 4, i / 16),
                   kCodebooks->iq2_xs[word & 511][i % 8], with_eighth_sign(word >> 9), i);
}

// A half, 32 low bytes of indices, 32 of signs, 8 of the indices' high bits, 8 of scales.
float iq2_s(const uint8_t* b, int i) {
  const int entry = b[2 + i / 8] + 256 * striped(b + 66, 1, 2, i / 8);
  return with_sign(half_at(b, 0) / 8, striped(b + 74, 1, 4, i / 16),
                   kCodebooks->iq2_s[entry][i % 8], b[34 + i / 8], i);
}

// A half, 64 indices, eight times 32 bits.
float iq3_xxs(const uint8_t* b, int i) {
  return xxs(half_at(b, 0) / 4, b + 66 + 4 * (i / 32), kCodebooks->iq3_xxs[b[2 + i / 4]][i % 4], i);
}

// A half, 64 low bytes of indices, 8 of their high bits, 32 of signs, 4 of scales.
float iq3_s(const uint8_t* b, int i) {
  const int entry = b[2 + i / 4] + 256 * striped(b + 66, 1, 1, i / 4);
  return with_sign(half_at(b, 0), striped(b + 106, 1, 4, i / 32), kCodebooks->iq3_s[entry][i % 4],
                   b[74 + i / 8], i);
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
    {41, "Q1_0", 128, 18, {}, decode<128, q1_0>},
    {42, "Q2_0", 64, 18, {}, decode<64, q2_0>},
    {15, "Q8_K", 256, 292, {}, decode<256, q8_k>},
    {19, "IQ1_S", 256, 50, {}, decode<256, iq1_s>, !kCodebooks},
    {29, "IQ1_M", 256, 56, {}, decode<256, iq1_m>, !kCodebooks},
    {16, "IQ2_XXS", 256, 66, {}, decode<256, iq2_xxs>, !kCodebooks},
    {17, "IQ2_XS", 256, 74, {}, decode<256, iq2_xs>, !kCodebooks},
    {22, "IQ2_S", 256, 82, {}, decode<256, iq2_s>, !kCodebooks},
    {18, "IQ3_XXS", 256, 98, {}, decode<256, iq3_xxs>, !kCodebooks},
    {21, "IQ3_S", 256, 110, {}, decode<256, iq3_s>, !kCodebooks},
    // ggml keeps no weights in these. Q8_1's block has 36 bytes there, and 40 in the gguf package.
    {9, "Q8_1"},
    {24, "I8"},
    {25, "I16"},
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
