// Arrays of float32, float16, bfloat16 or e4m3. The last needs the tensor's scale.

template <class T, DType kType>
struct PlainRows : RowsBase {
  static int64_t code_bytes(const RowFormat& f) { return f.width * int64_t{sizeof(T)}; }

  static ENGRAM_HD float element(const RowFormat& /*f*/, const RowBytes& row, int i) {
    return load_element<T>(row.plane[kCodes], i);
  }

#if ENGRAM_FOR_FILES
  static constexpr DType kCodeType = kType;

  static bool recognise(const StoredTypes& types, RowFormat& /*format*/) {
    return types.codes == kType && !(kType == DType::kE4M3 && types.scales);
  }

  static void encode(const RowFormat& f, const float* values, const WritableRow& row) {
    uint8_t* codes = row.plane[kCodes];
    for (int i = 0, width = f.width; i < width; ++i) store_float(kType, codes, i, values[i]);
  }

#elif ENGRAM_FOR_CPU
  static int64_t decode_vectors(const RowFormat& f, const RowBytes& row, Output to) {
    const uint8_t* codes = row.plane[kCodes];
    const int64_t count = f.width / kLanes * kLanes;
    for (int64_t i = 0; i < count; i += kLanes) {
      if constexpr (kType == DType::kE4M3) {
        to.put(i, load_e4m3(codes + i));
      } else {
        to.put(i, load_floats<T>(codes, i));
      }
    }
    return count;
  }

#elif ENGRAM_FOR_CUDA
  static constexpr int kAlignment = sizeof(T) == 1 ? 8 : 16;
  static constexpr int kInFlight = sizeof(T) == 4 ? 2 : 5;

  static __device__ Floats<8> read_eight(const RowFormat& /*f*/, const RowBytes& row, int i) {
    const uint8_t* codes = row.plane[kCodes] + i * sizeof(T);
    if constexpr (sizeof(T) == 1) {
      return decode_e4m3(*reinterpret_cast<const uint2*>(codes));
    } else if constexpr (sizeof(T) == 2) {
      return Pack<T>::read(codes).floats();
    } else {
      return Floats<8>::read(reinterpret_cast<const float*>(codes));
    }
  }
#endif
};

template <>
struct Rows<Encoding::kF32> : PlainRows<float, DType::kF32> {
  static constexpr std::string_view kShader = "f32";
#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& /*f*/) { return "f32"; }
#endif
};

template <>
struct Rows<Encoding::kF16> : PlainRows<F16, DType::kF16> {
  static constexpr std::string_view kShader = "f16";
#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& /*f*/) { return "f16"; }
#endif
};

template <>
struct Rows<Encoding::kBf16> : PlainRows<Bf16, DType::kBf16> {
  static constexpr std::string_view kShader = "bf16";
#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& /*f*/) { return "bf16"; }

  static constexpr Variant kVariants[] = {{}};
#endif
};

template <>
struct Rows<Encoding::kFp8> : PlainRows<E4M3, DType::kE4M3> {
  static constexpr std::string_view kShader = "fp8";
#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& /*f*/) { return "fp8"; }

  static constexpr Variant kVariants[] = {{}};
  static float largest_value(const RowFormat& /*f*/) { return kLargestFp8; }

  static void encode(const RowFormat& f, const float* values, const WritableRow& row) {
    encode_fp8(values, f.width, f.scale, row.plane[kCodes]);
  }
#endif
};
