// What GGUF's types have in common. See encodings-inl.hpp for how this is included.

/// Rows of whole blocks, each of kSize elements in kBytes with its scales inside. A type gives
///
///   kGguf                                            its number and name, from gguf()
///   float block_element(const uint8_t* block, int i)
///   Floats block_vector(const uint8_t* block, int i) optional, from i on; under ENGRAM_FOR_CPU
template <Encoding kEncoding, int kSize, int kBytes>
struct GgufRows : RowsBase {
  static_assert((kSize & (kSize - 1)) == 0);
  using Type = Rows<kEncoding>;

  static int64_t code_bytes(const RowFormat& f) { return int64_t{f.width / kSize} * kBytes; }

  static ENGRAM_HD float element(const RowFormat& /*f*/, const RowBytes& row, int i) {
    constexpr int kShift = std::countr_zero(unsigned{kSize});
    return Type::block_element(row.plane[kCodes] + int64_t{i >> kShift} * kBytes, i & (kSize - 1));
  }

  static constexpr GgufType gguf(uint32_t number, const char* name) {
    return {number, name, kSize, kBytes};
  }

#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& /*f*/) {
    std::string lower = Type::kGguf.name;
    for (char& c : lower) c += c >= 'A' && c <= 'Z' ? 'a' - 'A' : 0;
    return lower;
  }

  static int32_t width_multiple(const RowFormat& /*f*/) { return kSize; }

  /// A loop of known length lets the compiler work out where each element's bits are.
  static void decode_blocks(const RowFormat& f, const RowBytes& row, float* __restrict out) {
    const float scale = f.scale;
    const uint8_t* block = row.plane[kCodes];
    for (int first = 0; first < f.width; first += kSize, block += kBytes) {
      for (int i = 0; i < kSize; ++i) out[first + i] = Type::block_element(block, i) * scale;
    }
  }

#elif ENGRAM_FOR_CPU
  static int64_t decode_vectors(const RowFormat& f, const RowBytes& row, Output to) {
    if constexpr (requires { Type::block_vector(row.plane[kCodes], 0); }) {
      const uint8_t* block = row.plane[kCodes];
      for (int64_t first = 0; first < f.width; first += kSize, block += kBytes) {
        for (int i = 0; i < kSize; i += kLanes) to.put(first + i, Type::block_vector(block, i));
      }
      return f.width;
    }
    return 0;
  }
#endif
};

/// The float16 at a byte of a block.
ENGRAM_HD float half_at(const uint8_t* block, int offset) {
  return load_element<F16>(block + offset, 0);
}

/// Elements 0 to 15 of a block of 32 are the low nibbles of 16 bytes, and 16 to 31 the high ones.
ENGRAM_HD int nibble(const uint8_t* codes, int i) {
  return (codes[i & 15] >> (i < 16 ? 0 : 4)) & 15;
}

/// Field i of an array in which each run of `run` bytes holds the lowest `bits` bits of its bytes
/// first, then the next `bits`, and so on.
ENGRAM_HD int striped(const uint8_t* bytes, int run, int bits, int i) {
  const int per_run = run * 8 / bits;
  return (bytes[i / per_run * run + i % run] >> (i % per_run / run * bits)) & ((1 << bits) - 1);
}

/// In ggml's order of multiplications.
ENGRAM_HD float scaled(float step, int factor, int code) {
  return step * static_cast<float>(factor) * static_cast<float>(code);
}

#if ENGRAM_FOR_CPU
HWY_INLINE Floats splat_half_at(const uint8_t* block, int offset) {
  return splat_element(load<F16>(block + offset));
}

HWY_INLINE Codes nibbles(const uint8_t* codes, int i) {
  const Codes bytes = load_byte_codes(codes + (i & 15));
  return i < 16 ? bytes & splat_bits(15) : hn::ShiftRight<4>(bytes);
}
#endif
