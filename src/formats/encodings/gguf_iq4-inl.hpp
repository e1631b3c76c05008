// GGUF's 4-bit indices of 16 uneven levels.

// The levels as signed bytes, lowest first. Integers need no table in device memory.
constexpr uint64_t kLowIq4Levels = 0xF6EADDCFBFAD9881;   // -127 -104 -83 -65 -49 -35 -22 -10
constexpr uint64_t kHighIq4Levels = 0x7159453526190D01;  // 1 13 25 38 53 69 89 113

ENGRAM_HD int iq4_level(int code) {
  const uint64_t levels = code < 8 ? +kLowIq4Levels : +kHighIq4Levels;
  return static_cast<int8_t>(levels >> (8 * (code & 7)));
}

/// A half, and 32 nibbles.
template <>
struct Rows<Encoding::kGgufIq4Nl> : GgufRows<Encoding::kGgufIq4Nl, 32, 18> {
  static constexpr GgufType kGguf = gguf(20, "IQ4_NL");
  static constexpr std::string_view kShader = "iq4_nl";

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return static_cast<float>(iq4_level(nibble(b + 2, i))) * half_at(b, 0);
  }

#if ENGRAM_FOR_CPU
  static HWY_INLINE Floats block_vector(const uint8_t* b, int i) {
    static constexpr uint64_t kLevels[] = {kLowIq4Levels, kHighIq4Levels};
    const Codes high_bytes = look_up_bytes(kLevels, hn::ShiftLeft<24>(nibbles(b + 2, i)));
    const auto levels = hn::ShiftRight<24>(hn::BitCast(kLanesOf<int32_t>, high_bytes));
    return hn::ConvertTo(kFloats, levels) * splat_half_at(b, 0);
  }
#endif
};

/// A half, 2 bytes of the scales' high bits, 4 of their low ones, 128 of codes.
template <>
struct Rows<Encoding::kGgufIq4Xs> : GgufRows<Encoding::kGgufIq4Xs, 256, 136> {
  static constexpr GgufType kGguf = gguf(23, "IQ4_XS");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const int factor = striped(b + 4, 1, 4, i / 32) + 16 * striped(b + 2, 1, 2, i / 32) - 32;
    return scaled(half_at(b, 0), factor, iq4_level(striped(b + 8, 16, 4, i)));
  }
};
