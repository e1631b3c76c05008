// e4m3 codes, and a scale for each group. With e8m0 scales it is MXFP8.

template <>
struct Rows<Encoding::kFp8Blocks> : RowsBase {
  static constexpr int kUsedPlanes = 2;
  static constexpr std::string_view kShader = "fp8_blocks";

  static int64_t code_bytes(const RowFormat& f) { return f.width; }

  static ENGRAM_HD float element(const RowFormat& f, const RowBytes& row, int i) {
    return to_float(E4M3{row.plane[kCodes][i]}) * group_entry(f, row, kScales, i);
  }

#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& f) {
    return f.scale_type == DType::kE8M0 ? "mxfp8" : "fp8_blocks";
  }

  static constexpr DType kCodeType = DType::kE4M3;

  static bool recognise(const StoredTypes& types, RowFormat& /*format*/) {
    if (types.codes == DType::kE4M3) return types.scales.has_value();
    return types.packs_floats() && types.packed_bits() == 8;
  }

  static constexpr Variant kVariants[] = {{.group = 32, .scale_type = DType::kE8M0 }};

  static void encode(const RowFormat& f, const float* values, const WritableRow& row) {
    for (int i = 0; i < f.width; i += kScaledSpan) {
      const int count = std::min(kScaledSpan, f.width - i);
      float quotients[kScaledSpan];
      scale_groups(f, kLargestFp8, values + i, count, row.plane[kScales] + i / f.group, quotients);
      encode_fp8(quotients, count, 1, row.plane[kCodes] + i);
    }
  }

#elif ENGRAM_FOR_CPU
  static int64_t decode_vectors(const RowFormat& f, const RowBytes& row, Output to) {
    return for_each_group(f, [&](int64_t g, int64_t i, int64_t end) HWY_ATTR {
      const Floats scale = splat(load_float(f.scale_type, row.plane[kScales], g));
      for (; i < end; i += kLanes) to.put(i, load_e4m3(row.plane[kCodes] + i) * scale);
    });
  }

#elif ENGRAM_FOR_CUDA
  static constexpr int kAlignment = 8;
  static constexpr int kInFlight = 2;

  static __device__ Floats<8> read_eight(const RowFormat& f, const RowBytes& row, int i) {
    const uint2 codes = *reinterpret_cast<const uint2*>(row.plane[kCodes] + i);
    // Before the codes are used, so that the two loads wait together.
    const float scale = group_entry(f, row, kScales, i);
    return decode_e4m3(codes) * scale;
  }
#endif
};
