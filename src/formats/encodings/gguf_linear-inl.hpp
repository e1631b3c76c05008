// GGUF's integers with one scale for each block.

/// A float16 scale, maybe a float16 minimum, maybe 32 fifth bits, and 32 nibbles.
template <Encoding kEncoding, int kBits, bool kHasMinimum>
struct GgufLinearRows : GgufRows<kEncoding, 32, (kHasMinimum ? 4 : 2) + 4 * kBits> {
  static constexpr int kFifthBitsAt = kHasMinimum ? 4 : 2;
  static constexpr int kNibblesAt = kFifthBitsAt + (kBits == 5 ? 4 : 0);

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    int code = nibble(b + kNibblesAt, i);
    if (kBits == 5) code |= static_cast<int>(packed_code(b + kFifthBitsAt, 1, i)) << 4;
    const float scale = half_at(b, 0);
    if (kHasMinimum) return static_cast<float>(code) * scale + half_at(b, 2);
    return static_cast<float>(code - (1 << (kBits - 1))) * scale;
  }

#if ENGRAM_FOR_CPU
  static HWY_INLINE Floats block_vector(const uint8_t* b, int i) {
    Codes codes = nibbles(b + kNibblesAt, i);
    if (kBits == 5) {
      const Codes fifth_bits = splat_bits(load<uint32_t>(b + kFifthBitsAt));
      const Codes own_bit = (fifth_bits >> hn::Iota(kLanesOf<uint32_t>, i)) & splat_bits(1);
      codes = codes | hn::ShiftLeft<4>(own_bit);
    }
    if (kHasMinimum)
      return hn::MulAdd(code_values(codes), splat_half_at(b, 0), splat_half_at(b, 2));
    return code_values(codes - splat_bits(1U << (kBits - 1))) * splat_half_at(b, 0);
  }
#endif
};

template <>
struct Rows<Encoding::kGgufQ4_0> : GgufLinearRows<Encoding::kGgufQ4_0, 4, false> {
  static constexpr GgufType kGguf = gguf(2, "Q4_0");
  static constexpr std::string_view kShader = "q4_0";
};

template <>
struct Rows<Encoding::kGgufQ4_1> : GgufLinearRows<Encoding::kGgufQ4_1, 4, true> {
  static constexpr GgufType kGguf = gguf(3, "Q4_1");
  static constexpr std::string_view kShader = "q4_1";
};

template <>
struct Rows<Encoding::kGgufQ5_0> : GgufLinearRows<Encoding::kGgufQ5_0, 5, false> {
  static constexpr GgufType kGguf = gguf(6, "Q5_0");
  static constexpr std::string_view kShader = "q5_0";
};

template <>
struct Rows<Encoding::kGgufQ5_1> : GgufLinearRows<Encoding::kGgufQ5_1, 5, true> {
  static constexpr GgufType kGguf = gguf(7, "Q5_1");
  static constexpr std::string_view kShader = "q5_1";
};

/// A half, and 32 signed bytes.
template <>
struct Rows<Encoding::kGgufQ8_0> : GgufRows<Encoding::kGgufQ8_0, 32, 34> {
  static constexpr GgufType kGguf = gguf(8, "Q8_0");
  static constexpr std::string_view kShader = "q8_0";

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return static_cast<float>(static_cast<int8_t>(b[2 + i])) * half_at(b, 0);
  }

#if ENGRAM_FOR_CPU
  static HWY_INLINE Floats block_vector(const uint8_t* b, int i) {
    const auto codes = hn::PromoteTo(kLanesOf<int32_t>, load_lanes<int8_t>(b + 2 + i));
    return hn::ConvertTo(kFloats, codes) * splat_half_at(b, 0);
  }
#endif
};

/// A half, and 128 signs.
template <>
struct Rows<Encoding::kGgufQ1_0> : GgufRows<Encoding::kGgufQ1_0, 128, 18> {
  static constexpr GgufType kGguf = gguf(41, "Q1_0");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return scaled(half_at(b, 0), 1, 2 * striped(b + 2, 1, 1, i) - 1);
  }
};

/// A half, and 64 codes.
template <>
struct Rows<Encoding::kGgufQ2_0> : GgufRows<Encoding::kGgufQ2_0, 64, 18> {
  static constexpr GgufType kGguf = gguf(42, "Q2_0");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return scaled(half_at(b, 0), 1, striped(b + 2, 1, 2, i) - 1);
  }
};
