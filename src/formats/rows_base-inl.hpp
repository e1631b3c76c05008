// All that a storage format can say of itself. See encodings-inl.hpp for how this is included.

#if ENGRAM_FOR_CPU
/// A row on its way out of decode_vectors().
struct Output {
  float* out;
  float scale;

  HWY_INLINE void put(int64_t i, Floats v) const { store_floats<float>(v * splat(scale), out, i); }
};

/// Calls body(group, begin, end) for the whole vectors of each group, and gives their elements.
template <class Body>
HWY_INLINE int64_t for_each_group(const RowFormat& f, const Body& body) {
  if (f.group % kLanes != 0 && f.group < f.width) return 0;
  const int64_t count = f.width / kLanes * kLanes;
  for (int64_t g = 0, i = 0; i < count; ++g, i += f.group) body(g, i, std::min(i + f.group, count));
  return count;
}
#endif

/// A format's struct hides those of these members that do not hold for it, and adds three:
///
///   std::string name(const RowFormat&)       as users see it; under ENGRAM_FOR_FILES
///   int64_t code_bytes(const RowFormat&)     of one row in the plane kCodes
///   float element(const RowFormat&, const RowBytes&, int i)   without the tensor's scale
///
/// A row whose bytes are all ones must decode to NaN: that is how a bad id travels between ranks.
struct RowsBase {
  /// The codes; then an entry of RowFormat::scale_type for each group in the scales, and in the
  /// biases.
  static constexpr int kUsedPlanes = 1;

  /// Whether stored rows decode only with their ids: element() reads RowBytes::id, or a row of zero
  /// bytes, which stands for a missing one, is not zeros.
  static constexpr bool kNeedsIds = false;

  /// Its file in backends/webgpu/shaders/formats. With one, every backend gets kernels for it, and
  /// it serves tables. Without, it is for projections only, and is decoded when it is loaded.
  static constexpr std::string_view kShader{};

#if ENGRAM_FOR_FILES
  /// What this build lacks to decode it.
  static constexpr const char* kUnavailable = nullptr;

  /// A GGUF type is recognised by its number alone; see GgufRows.
  static constexpr GgufType kGguf{};

  /// Whether tensors of these types hold this format. It sets `bits`, if it has them. No two
  /// formats may claim the same types, unless one has kTensorNames.
  static bool recognise(const StoredTypes& /*types*/, RowFormat& /*format*/) { return false; }

  /// The last word of the name of each plane's tensor, if the usual ones ("weight", "weight_scale",
  /// "scales", ...) are not used. Other codes in uint8 need these, or they pass for FP4.
  static constexpr std::array<const char*, kPlanes> kTensorNames{};

  /// For a format with such names: the elements in a row, by the shapes of its codes and of its
  /// first constant.
  static int64_t width_of(const Shape& codes, const Shape& /*constant*/) { return codes[1]; }

  /// Of the codes' tensor in a converted file.
  static constexpr DType kCodeType = DType::kU8;

  /// The group to try first for a row with `count` scales of a type; or 0.
  static int64_t usual_group(const RowFormat& /*f*/, DType /*scales*/, int64_t /*count*/) {
    return 0;
  }

  /// Writers that lack the 8-bit floating-point types store scales as uint8. May throw.
  static DType type_of_scale_bytes(const RowFormat& /*f*/, const std::string& /*where*/) {
    return DType::kE8M0;
  }

  /// The last words of the names of small tensors beside the table's shards. pack_constants() gets
  /// them in host memory and makes RowFormat::constants. It throws unless they fit the format, so
  /// that no row, whatever its bytes and its id, can lead a decoder outside them.
  static constexpr std::span<const char* const> kConstantNames{};
  static std::vector<uint8_t> pack_constants(const RowFormat& /*f*/,
                                             std::span<const Tensor> /*tensors*/,
                                             const std::string& /*where*/) {
    return {};
  }

  /// The table types of `convert`, each under its name(). encode() gets finite values, in rows of a
  /// multiple of width_multiple().
  static constexpr std::span<const Variant> kVariants{};
  static int32_t width_multiple(const RowFormat& /*f*/) { return 1; }
  static constexpr void (*encode)(const RowFormat&, const float*, const WritableRow&) = nullptr;

  /// If the format needs a scale of the whole tensor: the largest magnitude without it. Else 0.
  static float largest_value(const RowFormat& /*f*/) { return 0; }

#elif ENGRAM_FOR_CPU
  /// Decodes the first elements of a row, and gives their count. element() finishes the rest.
  static int64_t decode_vectors(const RowFormat& /*f*/, const RowBytes& /*row*/, Output /*to*/) {
    return 0;
  }

#elif ENGRAM_FOR_CUDA
  // A format may add `Floats<8> read_eight(const RowFormat&, const RowBytes&, int i)`, which gives
  // what element() does from i on. i is a multiple of 8, and so is the format's group.
  static constexpr int kAlignment = 1;  // of every row's codes, for read_eight()
  static constexpr int kInFlight = 1;   // reads that a thread starts before it needs the first
#endif
};

/// The build makes an Encoding of each name in a line `struct Rows<Encoding::kName>` of encodings/.
template <Encoding kEncoding>
struct Rows : RowsBase {};
