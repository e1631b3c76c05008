// GGUF's e2m1 codes.

/// An e8m0 scale, and 32 nibbles.
template <>
struct Rows<Encoding::kGgufMxfp4> : GgufRows<Encoding::kGgufMxfp4, 32, 17> {
  static constexpr GgufType kGguf = gguf(39, "MXFP4");
  static constexpr std::string_view kShader = "mxfp4";

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return to_float(E2M1{static_cast<uint8_t>(nibble(b + 1, i))}) * to_float(E8M0{b[0]});
  }

#if ENGRAM_FOR_CPU
  static HWY_INLINE Floats block_vector(const uint8_t* b, int i) {
    return e2m1_values(nibbles(b + 1, i)) * splat(to_float(E8M0{b[0]}));
  }
#endif
};

/// Four e4m3 scales without a sign, of which the NaN means zero, and 64 codes without -0.
template <>
struct Rows<Encoding::kGgufNvfp4> : GgufRows<Encoding::kGgufNvfp4, 64, 36> {
  static constexpr GgufType kGguf = gguf(40, "NVFP4");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    const float scale = b[i / 16] == 0x7F ? 0 : decode_finite<4, 3, 7>(b[i / 16] & 0x7F);
    const E2M1 code{static_cast<uint8_t>(striped(b + 4, 8, 4, i))};
    return scale * (to_float(code) + 0.0F);
  }
};
