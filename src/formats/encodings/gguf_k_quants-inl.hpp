// GGUF's K-quants: blocks of 256, in which each run of 16 or 32 has a small scale of its own.

/// Where a block has kBits of each code: from byte kAt on, as striped() lays them out. The codes of
/// a run of 16 are in consecutive bytes, at one shift.
template <int kAt, unsigned kRun, unsigned kBits>
struct Stripes {
  static constexpr unsigned kWidth = kBits;
  static constexpr unsigned kMask = (1U << kBits) - 1;
  static constexpr unsigned kPerRun = kRun * 8 / kBits;

  static ENGRAM_HD unsigned byte(unsigned i) { return kAt + i / kPerRun * kRun + i % kRun; }
  static ENGRAM_HD unsigned shift(unsigned i) { return i % kPerRun / kRun * kBits; }
};

/// For a type whose codes are all in one place.
struct NoStripes {};

/// What the codes of a run are worth: step · code - minimum. Products of a float16 and these
/// small integers are exact, so only the difference is rounded, whether it is fused or not.
struct RunFactors {
  float step;
  float minimum = 0;
};

/// A code is its Low bits, then its High bits, less kZero. A type gives
///
///   kRunSize                                          the elements that have one scale
///   RunFactors factors(const uint8_t* block, int i)   of the run that has element i
///
/// Those with a kZero have no minimum.
template <Encoding kEncoding, int kBytes, class Low, class High, int kZero>
struct KQuantRows : GgufRows<kEncoding, 256, kBytes> {
  using Type = Rows<kEncoding>;
  static constexpr bool kHasHigh = !std::is_same_v<High, NoStripes>;

  static ENGRAM_HD float value_of(const RunFactors& run, unsigned code) {
    const float product = run.step * static_cast<float>(static_cast<int>(code) - kZero);
    return kZero == 0 ? product - run.minimum : product;
  }

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    unsigned code = (b[Low::byte(i)] >> Low::shift(i)) & Low::kMask;
    if constexpr (kHasHigh) {
      code |= ((b[High::byte(i)] >> High::shift(i)) & High::kMask) << Low::kWidth;
    }
    return value_of(Type::factors(b, i), code);
  }

#if ENGRAM_FOR_CPU
  template <class Field>
  static HWY_INLINE Codes field_lanes(const uint8_t* b, int i) {
    const Codes bytes = load_byte_codes(b + Field::byte(i));
    return hn::ShiftRightSame(bytes, static_cast<int>(Field::shift(i))) & splat_bits(Field::kMask);
  }

  static HWY_INLINE Floats run_vector(const uint8_t* b, int i, const RunFactors& run) {
    Codes codes = field_lanes<Low>(b, i);
    if constexpr (kHasHigh) codes = codes | hn::ShiftLeft<Low::kWidth>(field_lanes<High>(b, i));
    const Floats product = splat(run.step) * code_values(codes - splat_bits(kZero));
    return kZero == 0 ? product - splat(run.minimum) : product;
  }

  static int64_t decode_vectors(const RowFormat& f, const RowBytes& row, Output to) {
    static_assert(kLanes <= 16);
    const uint8_t* b = row.plane[kCodes];
    for (int64_t first = 0; first < f.width; first += 256, b += kBytes) {
      // A copy, which no store to the output can change, so that its halves are widened once.
      uint8_t block[kBytes];
      memcpy(block, b, kBytes);
      for (int begin = 0; begin < 256; begin += Type::kRunSize) {
        const RunFactors run = Type::factors(block, begin);
        for (int i = begin; i < begin + Type::kRunSize; i += kLanes) {
          to.put(first + i, run_vector(b, i, run));
        }
      }
    }
    return f.width;
  }

#elif ENGRAM_FOR_CUDA
  static constexpr int kAlignment = kBytes % 4 == 0 ? 4 : 2;

  /// The fields of four codes, one in each byte.
  template <class Field>
  static __device__ uint32_t four_fields(const uint8_t* b, int i) {
    const auto* halves = reinterpret_cast<const uint16_t*>(b + Field::byte(i));
    const uint32_t word = kAlignment == 4 ? *reinterpret_cast<const uint32_t*>(halves)
                                          : halves[0] | uint32_t{halves[1]} << 16;
    return (word >> Field::shift(i)) & Field::kMask * 0x01010101U;
  }

  static __device__ Floats<8> read_eight(const RowFormat& /*f*/, const RowBytes& row, int i) {
    const uint8_t* b = row.plane[kCodes] + unsigned(i) / 256 * kBytes;
    i &= 0xF8;
    uint32_t codes[2];
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      codes[k] = four_fields<Low>(b, i + 4 * k);
      if constexpr (kHasHigh) codes[k] |= four_fields<High>(b, i + 4 * k) << Low::kWidth;
    }
    const RunFactors run = Type::factors(b, i);
    Floats<8> x;
#pragma unroll
    for (int j = 0; j < 8; ++j) x[j] = value_of(run, (codes[j / 4] >> j % 4 * 8) & 0xFF);
    return x;
  }
#endif
};

/// 16 bytes of 4-bit scales and minimums, 64 of codes, two halves.
template <>
struct Rows<Encoding::kGgufQ2K>
    : KQuantRows<Encoding::kGgufQ2K, 84, Stripes<16, 32, 2>, NoStripes, 0> {
  static constexpr GgufType kGguf = gguf(10, "Q2_K");
  static constexpr std::string_view kShader = "q2_k";
  static constexpr int kRunSize = 16;

  static ENGRAM_HD RunFactors factors(const uint8_t* b, int i) {
    const int pair = b[i / 16];
    return {scaled(half_at(b, 80), pair & 15, 1), scaled(half_at(b, 82), pair >> 4, 1)};
  }
};

/// 32 bytes of third bits, 64 of codes, 12 of 6-bit scales, a half.
template <>
struct Rows<Encoding::kGgufQ3K>
    : KQuantRows<Encoding::kGgufQ3K, 110, Stripes<32, 32, 2>, Stripes<0, 32, 1>, 4> {
  static constexpr GgufType kGguf = gguf(11, "Q3_K");
  static constexpr std::string_view kShader = "q3_k";
  static constexpr int kRunSize = 16;

  static ENGRAM_HD RunFactors factors(const uint8_t* b, int i) {
    const int factor = striped(b + 96, 8, 4, i / 16) + 16 * striped(b + 104, 4, 2, i / 16) - 32;
    return {scaled(half_at(b, 108), factor, 1)};
  }
};

/// Q4_K and Q5_K begin with two halves and 12 bytes of 6-bit scales and minimums.
template <Encoding kEncoding, int kBytes, class Low, class High>
struct SixBitRows : KQuantRows<kEncoding, kBytes, Low, High, 0> {
  static constexpr int kRunSize = 32;

  /// `which` is 0 for the scale of run j, and 1 for its minimum.
  static ENGRAM_HD int six_bits(const uint8_t* b, int j, int which) {
    const int first = b[4 + 4 * which + j % 4];
    const int low = (b[12 + j % 4] >> 4 * which) & 15;
    return j < 4 ? first & 63 : low + 16 * (first >> 6);
  }

  static ENGRAM_HD RunFactors factors(const uint8_t* b, int i) {
    return {scaled(half_at(b, 0), six_bits(b, i / 32, 0), 1),
            scaled(half_at(b, 2), six_bits(b, i / 32, 1), 1)};
  }
};

template <>
struct Rows<Encoding::kGgufQ4K>
    : SixBitRows<Encoding::kGgufQ4K, 144, Stripes<16, 32, 4>, NoStripes> {
  static constexpr GgufType kGguf = gguf(12, "Q4_K");
  static constexpr std::string_view kShader = "q4_k";
};

template <>
struct Rows<Encoding::kGgufQ5K>
    : SixBitRows<Encoding::kGgufQ5K, 176, Stripes<48, 32, 4>, Stripes<16, 32, 1>> {
  static constexpr GgufType kGguf = gguf(13, "Q5_K");
  static constexpr std::string_view kShader = "q5_k";
};

/// 128 bytes of low nibbles, 64 of high bits, 16 signed scales, a half.
template <>
struct Rows<Encoding::kGgufQ6K>
    : KQuantRows<Encoding::kGgufQ6K, 210, Stripes<0, 64, 4>, Stripes<128, 32, 2>, 32> {
  static constexpr GgufType kGguf = gguf(14, "Q6_K");
  static constexpr std::string_view kShader = "q6_k";
  static constexpr int kRunSize = 16;

  static ENGRAM_HD RunFactors factors(const uint8_t* b, int i) {
    return {scaled(half_at(b, 208), static_cast<int8_t>(b[192 + i / 16]), 1)};
  }
};

/// A float32 scale, 256 signed bytes, and sums of those.
template <>
struct Rows<Encoding::kGgufQ8K> : GgufRows<Encoding::kGgufQ8K, 256, 292> {
  static constexpr GgufType kGguf = gguf(15, "Q8_K");

  static ENGRAM_HD float block_element(const uint8_t* b, int i) {
    return scaled(load<float>(b), 1, static_cast<int8_t>(b[4 + i]));
  }
};
