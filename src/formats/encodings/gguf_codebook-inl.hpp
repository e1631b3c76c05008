// GGUF's IQ1, IQ2 and IQ3 types. An index names eight or four elements at once, as an entry of one
// of ggml's codebooks. A run of elements has a small scale s, which stands for the odd factor
// 2s + 1. The codebooks lie in host memory, so no kernel sees these types.
#if ENGRAM_FOR_FILES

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

template <Encoding kEncoding, int kSize, int kBytes>
struct CodebookRows : GgufRows<kEncoding, kSize, kBytes> {
  static constexpr const char* kUnavailable =
      kCodebooks ? nullptr
                 : "FlashEngram was built without ggml's codebooks; run `pip install gguf`, and "
                   "build it again with -DENGRAM_GGUF_CODEBOOKS=ON";
};

inline int word_at(const uint8_t* words, int index) { return load<uint16_t>(words + 2 * index); }

/// IQ1's entries are -1, 0 and 1, all moved up or down by an eighth.
inline float ternary(float step, int scale, int entry, int down, int i) {
  return scaled(step / 8, 2 * scale + 1, 8 * kCodebooks->iq1_s[entry][i % 8] + 1 - 2 * down);
}

/// A half, 32 low bytes of indices, and for each 32 elements a word: four times 3 high bits of an
/// index, 3 bits of scale, and the direction.
template <>
struct Rows<Encoding::kGgufIq1S> : CodebookRows<Encoding::kGgufIq1S, 256, 50> {
  static constexpr GgufType kGguf = gguf(19, "IQ1_S");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const int word = word_at(b + 34, i / 32);
    const int entry = b[2 + i / 8] + 256 * ((word >> (3 * (i / 8 % 4))) & 7);
    return ternary(half_at(b, 0), (word >> 12) & 7, entry, word >> 15, i);
  }
};

/// 32 low bytes of indices; 32 nibbles, each 3 high bits of one and its direction; four words, each
/// four 3-bit scales and then a nibble of the half.
template <>
struct Rows<Encoding::kGgufIq1M> : CodebookRows<Encoding::kGgufIq1M, 256, 56> {
  static constexpr GgufType kGguf = gguf(29, "IQ1_M");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const auto quarter = [&](int k) { return word_at(b + 48, k) >> 12 << (4 * k); };
    const F16 step{static_cast<uint16_t>(quarter(0) | quarter(1) | quarter(2) | quarter(3))};
    const int scale = (word_at(b + 48, i / 64) >> (3 * (i / 16 % 4))) & 7;
    const int high = striped(b + 32, 1, 4, i / 8);
    return ternary(to_float(step), scale, b[i / 8] + 256 * (high & 7), high >> 3, i);
  }
};

/// The entries of IQ2 and IQ3 are magnitudes. `signs` has a bit for each of eight elements.
inline float with_sign(float step, int scale, int magnitude, uint32_t signs, int i) {
  return scaled(step, 2 * scale + 1, magnitude * (1 - 2 * static_cast<int>((signs >> i % 8) & 1)));
}

/// Where seven signs are stored, the eighth makes the number of negative elements even.
inline uint32_t with_eighth_sign(uint32_t seven) { return seven | (std::popcount(seven) & 1) << 7; }

/// The XXS types have 32 bits for each 32 elements: four times seven signs, and 4 bits of scale.
inline float xxs(float step, const uint8_t* bits, int magnitude, int i) {
  const auto word = load<uint32_t>(bits);
  const uint32_t signs = with_eighth_sign((word >> (7 * (i / 8 % 4))) & 127);
  return with_sign(step, static_cast<int>(word >> 28), magnitude, signs, i);
}

/// A half, and for each 32 elements four indices and their 32 bits.
template <>
struct Rows<Encoding::kGgufIq2Xxs> : CodebookRows<Encoding::kGgufIq2Xxs, 256, 66> {
  static constexpr GgufType kGguf = gguf(16, "IQ2_XXS");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const uint8_t* run = b + 2 + 8 * (i / 32);
    return xxs(half_at(b, 0) / 8, run + 4, kCodebooks->iq2_xxs[run[i / 8 % 4]][i % 8], i);
  }
};

/// A half, 32 words of a 9-bit index and seven signs, 8 bytes of scales.
template <>
struct Rows<Encoding::kGgufIq2Xs> : CodebookRows<Encoding::kGgufIq2Xs, 256, 74> {
  static constexpr GgufType kGguf = gguf(17, "IQ2_XS");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const int word = word_at(b + 2, i / 8);
    return with_sign(half_at(b, 0) / 8, striped(b + 66, 1, 4, i / 16),
                     kCodebooks->iq2_xs[word & 511][i % 8], with_eighth_sign(word >> 9), i);
  }
};

/// A half, 32 low bytes of indices, 32 of signs, 8 of the indices' high bits, 8 of scales.
template <>
struct Rows<Encoding::kGgufIq2S> : CodebookRows<Encoding::kGgufIq2S, 256, 82> {
  static constexpr GgufType kGguf = gguf(22, "IQ2_S");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const int entry = b[2 + i / 8] + 256 * striped(b + 66, 1, 2, i / 8);
    return with_sign(half_at(b, 0) / 8, striped(b + 74, 1, 4, i / 16),
                     kCodebooks->iq2_s[entry][i % 8], b[34 + i / 8], i);
  }
};

/// A half, 64 indices, eight times 32 bits.
template <>
struct Rows<Encoding::kGgufIq3Xxs> : CodebookRows<Encoding::kGgufIq3Xxs, 256, 98> {
  static constexpr GgufType kGguf = gguf(18, "IQ3_XXS");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return xxs(half_at(b, 0) / 4, b + 66 + 4 * (i / 32), kCodebooks->iq3_xxs[b[2 + i / 4]][i % 4],
               i);
  }
};

/// A half, 64 low bytes of indices, 8 of their high bits, 32 of signs, 4 of scales.
template <>
struct Rows<Encoding::kGgufIq3S> : CodebookRows<Encoding::kGgufIq3S, 256, 110> {
  static constexpr GgufType kGguf = gguf(21, "IQ3_S");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const int entry = b[2 + i / 4] + 256 * striped(b + 66, 1, 1, i / 4);
    return with_sign(half_at(b, 0), striped(b + 106, 1, 4, i / 32), kCodebooks->iq3_s[entry][i % 4],
                     b[74 + i / 8], i);
  }
};

#endif
