// Signed bytes without a zero point, and a scale for each row or group. INT4 values that are kept
// one to a byte are these too.

template <>
struct Rows<Encoding::kInt8> : RowsBase {
  static constexpr int kUsedPlanes = 2;
  static constexpr std::string_view kShader = "int8";

  static int64_t code_bytes(const RowFormat& f) { return f.width; }

  static ENGRAM_HD float element(const RowFormat& f, const RowBytes& row, int i) {
    const auto code = static_cast<int8_t>(row.plane[kCodes][i]);
    return static_cast<float>(code) * group_entry(f, row, kScales, i);
  }

#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& /*f*/) { return "int8"; }

  static constexpr DType kCodeType = DType::kI8;

  static bool recognise(const StoredTypes& types, RowFormat& /*format*/) {
    return types.codes == DType::kI8;
  }

#elif ENGRAM_FOR_CPU
  static int64_t decode_vectors(const RowFormat& f, const RowBytes& row, Output to) {
    return for_each_group(f, [&](int64_t g, int64_t i, int64_t end) HWY_ATTR {
      const Floats scale = splat(load_float(f.scale_type, row.plane[kScales], g));
      for (; i < end; i += kLanes) {
        const auto codes = load_lanes<int8_t>(row.plane[kCodes] + i);
        to.put(i, hn::ConvertTo(kFloats, hn::PromoteTo(kLanesOf<int32_t>, codes)) * scale);
      }
    });
  }

#elif ENGRAM_FOR_CUDA
  static constexpr int kAlignment = 8;
  static constexpr int kInFlight = 2;

  static __device__ Floats<8> read_eight(const RowFormat& f, const RowBytes& row, int i) {
    const uint2 codes = *reinterpret_cast<const uint2*>(row.plane[kCodes] + i);
    const float scale = group_entry(f, row, kScales, i);  // as in fp8_blocks-inl.hpp
    Floats<8> x;
#pragma unroll
    for (int j = 0; j < 8; ++j)
      x[j] = static_cast<int8_t>((j < 4 ? codes.x : codes.y) >> j % 4 * 8);
    return x * scale;
  }
#endif
};
