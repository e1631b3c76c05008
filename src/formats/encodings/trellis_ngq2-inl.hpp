// NGQ2's tables. A row is a ring of 4-bit symbols, high nibble first, and a gain. The last four
// symbols pick a pair of values from the constants: the stored codebook, and then the same with
// each pair's first value negated.

template <>
struct Rows<Encoding::kNgq2> : RowsBase {
  static constexpr int kUsedPlanes = 2;
  static constexpr std::string_view kShader = "ngq2";
  static constexpr int kPairs = 1024;

  static int64_t code_bytes(const RowFormat& f) { return f.width / 4; }

  /// Only the low 16 bits of `state` count.
  static ENGRAM_HD uint32_t pair_of(uint32_t state) { return (state * (state + 1) >> 6) % kPairs; }

  /// Byte `at` of the ring in the low bits, and the `count` - 1 before it above.
  static ENGRAM_HD uint32_t bytes_up_to(const RowFormat& f, const RowBytes& row, int at,
                                        int count) {
    uint32_t bytes = 0;
    for (int j = at + 1 - count; j <= at; ++j) {
      bytes = bytes << 8 | row.plane[kCodes][j < 0 ? j + f.width / 4 : j];
    }
    return bytes;
  }

  static ENGRAM_HD float element(const RowFormat& f, const RowBytes& row, int i) {
    const uint32_t state = bytes_up_to(f, row, i / 4, 3) >> (i % 4 < 2 ? 4 : 0);
    return f.constants.as<float>()[2 * pair_of(state) + i % 2] * group_entry(f, row, kScales, i);
  }

#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& /*f*/) { return "ngq2"; }

  static constexpr std::array<const char*, kPlanes> kTensorNames{"ngq2_symbols", "ngq2_gain"};
  static constexpr const char* kConstantNames[] = {"ngq2.codebook"};

  static int64_t width_of(const Shape& codes, const Shape& /*book*/) { return 4 * codes[1]; }
  static int32_t width_multiple(const RowFormat& /*f*/) { return 8; }

  static bool recognise(const StoredTypes& types, RowFormat& format) {
    return types.codes == DType::kU8 && types.width % width_multiple(format) == 0;
  }

  static std::vector<uint8_t> pack_constants(const RowFormat& f, std::span<const Tensor> tensors,
                                             const std::string& where) {
    const Tensor& book = tensors[0];
    if (book.dtype != DType::kF32 || book.shape != Shape{kPairs / 2, 2}) {
      bad_checkpoint("{}: its {} is {} {}, but must be float32 ({}, 2)", where, kConstantNames[0],
                     name_of(book.dtype), book.shape.text(), kPairs / 2);
    }
    if (f.group != f.width) {
      bad_checkpoint("{}: it has a gain for each {} elements, but must have one for each row",
                     where, f.group);
    }
    std::vector<uint8_t> packed(2 * book.bytes());
    for (int i = 0; i < 2 * kPairs; ++i) {
      const float value = load_element<float>(book.data.as<void>(), i % kPairs);
      store_float(DType::kF32, packed.data(), i, i >= kPairs && i % 2 == 0 ? -value : value);
    }
    return packed;
  }

#elif ENGRAM_FOR_CPU
  // A vector's pairs are put together from plain loads, which are no slower than a gather.
  static int64_t decode_vectors(const RowFormat& f, const RowBytes& row, Output to) {
    const uint8_t* codes = row.plane[kCodes];
    const auto* pairs = f.constants.as<uint64_t>();
    const Floats gain = splat(load_float(f.scale_type, row.plane[kScales], 0));
    const int64_t count = f.width / kLanes * kLanes;
    uint32_t recent = bytes_up_to(f, row, -1, 2);
    for (int64_t i = 0; i < count / 4; ++i) {
      recent = recent << 8 | codes[i];
      memcpy(to.out + 4 * i, &pairs[pair_of(recent >> 4)], 8);
      memcpy(to.out + 4 * i + 2, &pairs[pair_of(recent)], 8);
    }
    for (int64_t i = 0; i < count; i += kLanes) to.put(i, load_floats<float>(to.out, i) * gain);
    return count;
  }

#elif ENGRAM_FOR_CUDA
  static __device__ Floats<8> read_eight(const RowFormat& f, const RowBytes& row, int i) {
    const uint32_t recent = bytes_up_to(f, row, i / 4 + 1, 4);
    const float gain = load_float(f.scale_type, row.plane[kScales], 0);
    Floats<8> x;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 pair = f.constants.as<float2>()[pair_of(recent >> (12 - 4 * j))];
      x[2 * j] = pair.x, x[2 * j + 1] = pair.y;
    }
    return x * gain;
  }
#endif
};
