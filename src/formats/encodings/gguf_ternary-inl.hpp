// GGUF's codes of -1, 0 and 1.

/// Runs of 32, 16 and 4 bytes, each byte a base-3 fraction of up to five digits; then a half.
template <>
struct Rows<Encoding::kGgufTq1_0> : GgufRows<Encoding::kGgufTq1_0, 256, 54> {
  static constexpr GgufType kGguf = gguf(34, "TQ1_0");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    constexpr int kPowers[] = {1, 3, 9, 27, 81};
    int run = 32;
    const uint8_t* codes = b;
    for (; run > 4 && i >= 5 * run; run = run == 32 ? 16 : 4) {
      i -= 5 * run;
      codes += run;
    }
    return scaled(half_at(b, 52), 1, ((codes[i % run] * kPowers[i / run]) & 255) * 3 / 256 - 1);
  }
};

/// 64 bytes of codes, and a half.
template <>
struct Rows<Encoding::kGgufTq2_0> : GgufRows<Encoding::kGgufTq2_0, 256, 66> {
  static constexpr GgufType kGguf = gguf(35, "TQ2_0");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return scaled(half_at(b, 64), 1, striped(b, 32, 2, i) - 1);
  }
};
