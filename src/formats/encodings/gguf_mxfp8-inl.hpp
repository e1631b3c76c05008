// GGUF's type 43 as unsloth writes it. ggml gave the same number to plain e4m3, and
// checkpoint/containers/gguf.cpp tells the two apart.

/// An e8m0 scale, and 32 e4m3 codes.
template <>
struct Rows<Encoding::kGgufMxfp8> : GgufRows<Encoding::kGgufMxfp8, 32, 33> {
  static constexpr GgufType kGguf = gguf(43, "MXFP8");
  static constexpr std::string_view kShader = "mxfp8";

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return to_float(E4M3{b[1 + i]}) * to_float(E8M0{b[0]});
  }

#if ENGRAM_FOR_CPU
  static HWY_INLINE Floats block_vector(const uint8_t* b, int i) {
    return load_e4m3(b + 1 + i) * splat(to_float(E8M0{b[0]}));
  }

#elif ENGRAM_FOR_CUDA
  static constexpr int kAlignment = 4;
  static constexpr int kInFlight = 2;

  /// The codes begin at any byte of a word, so they are shifted out of the words that hold them.
  static __device__ Floats<8> read_eight(const RowFormat& /*f*/, const RowBytes& row, int i) {
    const auto* words = reinterpret_cast<const uint32_t*>(row.plane[kCodes]);
    const unsigned block = unsigned(i) / 32 * 33;
    const unsigned at = block + 1 + unsigned(i) % 32;
    const uint32_t first = words[at / 4], second = words[at / 4 + 1], last = words[(at + 7) / 4];
    const float scale = to_float(E8M0{row.plane[kCodes][block]});
    const unsigned shift = at % 4 * 8;
    const uint2 codes{__funnelshift_r(first, second, shift), __funnelshift_r(second, last, shift)};
    return decode_e4m3(codes) * scale;
  }
#endif
};
