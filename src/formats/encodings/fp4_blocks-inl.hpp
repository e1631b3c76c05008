// e2m1 codes, low nibble first, and a scale for each group: NVFP4 and MXFP4.

template <>
struct Rows<Encoding::kFp4Blocks> : RowsBase {
  static constexpr int kUsedPlanes = 2;
  static constexpr std::string_view kShader = "fp4_blocks";

  static int64_t code_bytes(const RowFormat& f) { return ceil_div(f.width, 2); }

  static ENGRAM_HD float element(const RowFormat& f, const RowBytes& row, int i) {
    const E2M1 code{static_cast<uint8_t>(packed_code(row.plane[kCodes], 4, i))};
    return to_float(code) * group_entry(f, row, kScales, i);
  }

#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& f) {
    return f.scale_type == DType::kE8M0 ? "mxfp4" : "nvfp4";
  }

  static bool recognise(const StoredTypes& types, RowFormat& /*format*/) {
    return types.codes == DType::kE2M1 || (types.packs_floats() && types.packed_bits() == 4);
  }

  static int64_t usual_group(const RowFormat& /*f*/, DType scales, int64_t /*count*/) {
    return scales == DType::kE4M3 || scales == DType::kU8 ? 16 : 0;
  }

  static DType type_of_scale_bytes(const RowFormat& f, const std::string& where) {
    if (f.group == 16) return DType::kE4M3;
    if (f.group > 16 && f.group == std::min(f.width, 32)) return DType::kE8M0;
    bad_checkpoint("{} has a byte for each {} elements, but NVFP4 has one for 16, and MXFP4 for 32",
                   where, f.group);
  }

  static constexpr float kLargestCode = 6;
  static constexpr Variant kVariants[] = {{.group = 16, .scale_type = DType::kE4M3},
                                          {.group = 32,
                                           .scale_type = DType::kE8M0 }};
  static int32_t width_multiple(const RowFormat& /*f*/) { return 2; }

  static float largest_value(const RowFormat& f) {
    return f.scale_type == DType::kE4M3 ? kLargestFp8 * kLargestCode : 0;
  }

  /// Counts the midpoints between 0, 0.5, 1, 1.5, 2, 3, 4 and 6 that x is past; a tie goes to the
  /// even code. Unlike branches, this costs the same for random values.
  static int code_of(float x) {
    const float m = std::abs(x);
    const int code = int{m > 0.25F} + int{m >= 0.75F} + int{m > 1.25F} + int{m >= 1.75F} +
                     int{m > 2.5F} + int{m >= 3.5F} + int{m > 5.0F};
    return code | static_cast<int>(bit_cast<uint32_t>(x) >> 31 << 3);
  }

  static void encode(const RowFormat& f, const float* values, const WritableRow& row) {
    for (int first = 0; first < f.width; first += kScaledSpan) {
      const int count = std::min(kScaledSpan, f.width - first);
      float quotients[kScaledSpan];
      scale_groups(f, kLargestCode, values + first, count, row.plane[kScales] + first / f.group,
                   quotients);
      int codes[kScaledSpan];
      for (int i = 0; i < count; ++i) codes[i] = code_of(quotients[i]);
      uint8_t* bytes = row.plane[kCodes] + first / 2;
      for (int i = 0; i < count / 2; ++i) bytes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
  }

#elif ENGRAM_FOR_CPU
  static int64_t decode_vectors(const RowFormat& f, const RowBytes& row, Output to) {
    if (code_bytes(f) < CodeStream::kWindowBytes) return 0;
    const CodeStream codes(row.plane[kCodes], code_bytes(f), 4);
    return for_each_group(f, [&](int64_t g, int64_t i, int64_t end) HWY_ATTR {
      const Floats scale = splat(load_float(f.scale_type, row.plane[kScales], g));
      for (; i < end; i += kLanes) to.put(i, e2m1_values(codes.from(i)) * scale);
    });
  }

#elif ENGRAM_FOR_CUDA
  static constexpr int kAlignment = 4;
  static constexpr int kInFlight = 2;

  static __device__ Floats<8> read_eight(const RowFormat& f, const RowBytes& row, int i) {
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(row.plane[kCodes] + i / 2);
    const float scale = group_entry(f, row, kScales, i);  // as in fp8_blocks-inl.hpp
    return decode_e2m1(codes) * scale;
  }
#endif
};
