// MLX's integers: a little-endian stream of codes of 1 to 8 bits, and a scale and a bias for each
// group.

template <>
struct Rows<Encoding::kAffine> : RowsBase {
  static constexpr int kUsedPlanes = 3;
  static constexpr std::string_view kShader = "affine";

  static int64_t code_bytes(const RowFormat& f) { return ceil_div(int64_t{f.width} * f.bits, 8); }

  static ENGRAM_HD float element(const RowFormat& f, const RowBytes& row, int i) {
    const auto code = static_cast<float>(packed_code(row.plane[kCodes], f.bits, i));
    return fmaf(code, group_entry(f, row, kScales, i), group_entry(f, row, kBiases, i));
  }

#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& f) { return fmt::format("affine{}", f.bits); }

  static bool recognise(const StoredTypes& types, RowFormat& format) {
    format.bits = types.packed_bits();
    return format.bits > 0 && !types.packs_floats();
  }

  static int64_t usual_group(const RowFormat& f, DType /*scales*/, int64_t count) {
    return count > 0 && f.width % count == 0 ? f.width / count : 0;
  }

#elif ENGRAM_FOR_CPU
  static int64_t decode_vectors(const RowFormat& f, const RowBytes& row, Output to) {
    if (code_bytes(f) < CodeStream::kWindowBytes) return 0;
    const CodeStream codes(row.plane[kCodes], code_bytes(f), f.bits);
    return for_each_group(f, [&](int64_t g, int64_t i, int64_t end) HWY_ATTR {
      const Floats scale = splat(load_float(f.scale_type, row.plane[kScales], g));
      const Floats bias = splat(load_float(f.scale_type, row.plane[kBiases], g));
      for (; i < end; i += kLanes) to.put(i, hn::MulAdd(code_values(codes.from(i)), scale, bias));
    });
  }
#endif
};
