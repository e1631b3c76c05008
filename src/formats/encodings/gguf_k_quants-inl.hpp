// GGUF's K-quants: blocks of 256, in which each run of 16 or 32 has a small scale of its own.

/// 16 bytes of 4-bit scales and minimums, 64 of codes, two halves.
template <>
struct Rows<Encoding::kGgufQ2K> : GgufRows<Encoding::kGgufQ2K, 256, 84> {
  static constexpr GgufType kGguf = gguf(10, "Q2_K");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const int pair = b[i / 16];
    return scaled(half_at(b, 80), pair & 15, striped(b + 16, 32, 2, i)) -
           scaled(half_at(b, 82), pair >> 4, 1);
  }
};

/// 32 bytes of third bits, 64 of codes, 12 of 6-bit scales, a half.
template <>
struct Rows<Encoding::kGgufQ3K> : GgufRows<Encoding::kGgufQ3K, 256, 110> {
  static constexpr GgufType kGguf = gguf(11, "Q3_K");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const int factor = striped(b + 96, 8, 4, i / 16) + 16 * striped(b + 104, 4, 2, i / 16) - 32;
    return scaled(half_at(b, 108), factor,
                  striped(b + 32, 32, 2, i) + 4 * striped(b, 32, 1, i) - 4);
  }
};

/// Q4_K and Q5_K begin with two halves and 12 bytes of 6-bit scales and minimums.
ENGRAM_HD float with_minimum(const uint8_t* b, int i, int code) {
  const int j = i / 32;
  const auto six_bits = [&](int which) {
    const int first = b[4 + 4 * which + j % 4];
    return j < 4 ? first & 63 : striped(b + 12, 4, 4, j % 4 + 4 * which) + 16 * (first >> 6);
  };
  return scaled(half_at(b, 0), six_bits(0), code) - scaled(half_at(b, 2), six_bits(1), 1);
}

template <>
struct Rows<Encoding::kGgufQ4K> : GgufRows<Encoding::kGgufQ4K, 256, 144> {
  static constexpr GgufType kGguf = gguf(12, "Q4_K");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return with_minimum(b, i, striped(b + 16, 32, 4, i));
  }
};

template <>
struct Rows<Encoding::kGgufQ5K> : GgufRows<Encoding::kGgufQ5K, 256, 176> {
  static constexpr GgufType kGguf = gguf(13, "Q5_K");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return with_minimum(b, i, striped(b + 48, 32, 4, i) + 16 * striped(b + 16, 32, 1, i));
  }
};

/// 128 bytes of low nibbles, 64 of high bits, 16 signed scales, a half.
template <>
struct Rows<Encoding::kGgufQ6K> : GgufRows<Encoding::kGgufQ6K, 256, 210> {
  static constexpr GgufType kGguf = gguf(14, "Q6_K");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const int code = striped(b, 64, 4, i) + 16 * striped(b + 128, 32, 2, i) - 32;
    return scaled(half_at(b, 208), static_cast<int8_t>(b[192 + i / 16]), code);
  }
};

/// A float32 scale, 256 signed bytes, and sums of those.
template <>
struct Rows<Encoding::kGgufQ8K> : GgufRows<Encoding::kGgufQ8K, 256, 292> {
  static constexpr GgufType kGguf = gguf(15, "Q8_K");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return scaled(load<float>(b), 1, static_cast<int8_t>(b[4 + i]));
  }
};
