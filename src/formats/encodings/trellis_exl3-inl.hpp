// EXL3's tables: the code of trellis.hpp, plus a bias for each head.

template <>
struct Rows<Encoding::kExl3> : RowsBase {
  static constexpr bool kNeedsIds = true;
  static constexpr std::string_view kShader = "exl3";

  static ENGRAM_HD int64_t code_bytes(const RowFormat& f) {
    return trellis::kScaleBytes + int64_t{f.width} * f.bits / 8;
  }

  static ENGRAM_HD float scale_of(const RowBytes& row) {
    return load_element<F16>(row.plane[kCodes], 0);
  }

  // The product of two float16 is exact, so it does not matter whether the sum is fused with it.
  static ENGRAM_HD float element(const RowFormat& f, const RowBytes& row, int i) {
    const uint8_t* codes = row.plane[kCodes] + trellis::kScaleBytes;
    uint32_t state = 0;
    for (int at = i + 1 - trellis::codes_in_state(f.bits); at <= i; ++at) {
      const uint32_t code = packed_code(codes, f.bits, at < 0 ? at + f.width : at);
      state = trellis::next_state(state, f.bits, code);
    }
    return trellis::value_of(state) * scale_of(row) + trellis::bias_of(f, row.id)[i];
  }

#if ENGRAM_FOR_FILES
  static std::string name(const RowFormat& f) { return fmt::format("trellis{}", f.bits); }

  static constexpr DType kCodeType = DType::kI16;
  static constexpr std::array<const char*, kPlanes> kTensorNames{"trellis"};
  static constexpr const char* kConstantNames[] = {"head_bias", "head_offsets"};

  static int64_t width_of(const Shape& /*codes*/, const Shape& bias) {
    return bias.rank() == 2 ? bias[1] : 0;
  }

  static bool recognise(const StoredTypes& types, RowFormat& format) {
    const int64_t bits = (types.row_bits - 8 * trellis::kScaleBytes) / std::max(types.width, 1);
    if (types.codes != kCodeType || bits < 1 || bits > 8) return false;
    format.bits = static_cast<int32_t>(bits);
    return true;
  }

  static std::vector<uint8_t> pack_constants(const RowFormat& f, std::span<const Tensor> tensors,
                                             const std::string& where) {
    const Tensor& bias = tensors[0];
    const Tensor& offsets = tensors[1];
    const int64_t heads = offsets.elements();
    if (bias.dtype != DType::kF16 || offsets.dtype != DType::kI64 || offsets.rank() != 1 ||
        heads == 0 || bias.shape != Shape{heads, f.width}) {
      bad_checkpoint(
          "{}: its head_bias is {} {} and its head_offsets are {} {}, but they must be float16 "
          "(heads, {}) and int64 (heads)",
          where, name_of(bias.dtype), bias.shape.text(), name_of(offsets.dtype),
          offsets.shape.text(), f.width);
    }
    for (int64_t head = 1; head < heads; ++head) {
      if (offsets.ints()[head] >= offsets.ints()[head - 1]) continue;
      bad_checkpoint("{}: its head_offsets must rise, but {} follows {}", where,
                     offsets.ints()[head], offsets.ints()[head - 1]);
    }
    const int64_t bias_bytes = bytes_of(DType::kF32, bias.elements());
    std::vector<uint8_t> packed(bias_bytes + offsets.bytes());
    for (int64_t i = 0; i < bias.elements(); ++i) {
      store_float(DType::kF32, packed.data(), i, load_element<F16>(bias.data.as<void>(), i));
    }
    memcpy(&packed[bias_bytes], offsets.data.as<void>(), offsets.bytes());
    return packed;
  }

  // They have no encode(), since a row takes a search: see trellis_search.hpp.
  static constexpr Variant kVariants[] = {{.bits = 2}, {.bits = 3}, {.bits = 4}, {.bits = 5},
                                          {.bits = 6}, {.bits = 7}, {.bits = 8 }};
  static int32_t width_multiple(const RowFormat& f) { return 16 / (f.bits & -f.bits); }

#elif ENGRAM_FOR_CPU
  /// Reverses the order of the codes in each run of kRun, among the kAll lowest. Clears the rest.
  template <int kBits, int kRun, int kAll>
  static HWY_INLINE Codes reversed(Codes codes) {
    constexpr int kHalf = kRun / 2 * kBits;
    constexpr int kDistance = kRun * kBits - kHalf;
    constexpr auto repeated = [](uint32_t mask) {
      for (int run = kRun; run < kAll; run += kRun) mask |= mask << (kRun * kBits);
      return mask;
    };
    const Codes low = splat_bits(repeated((1U << kHalf) - 1));
    const Codes swapped =
        hn::ShiftLeft<kDistance>(codes & low) | (hn::ShiftRight<kDistance>(codes) & low);
    if constexpr (kRun == 2) {
      return swapped;
    } else if constexpr (kRun == 3) {
      return swapped | (codes & hn::ShiftLeft<kBits>(low));
    } else {
      return reversed<kBits, kRun / 2, kAll>(swapped);
    }
  }

  static HWY_INLINE Floats values_of(Codes states) {
    const Codes product = states * splat_bits(trellis::kMultiplier);
    const Codes even = splat_bits(0x00FF00FF);
    const Codes pairs = (product & even) + (hn::ShiftRight<8>(product) & even);
    const Codes sum = hn::ShiftRight<16>(pairs + hn::ShiftLeft<16>(pairs));
    return from_float16_bits(to_float16_bits(
        hn::MulAdd(code_values(sum), splat(trellis::kStep), splat(trellis::kLeast))));
  }

  /// Calls put(i, states) for the first `count` positions. With the ring's last word in place of
  /// the scale, a row is a plain stream, and each vector takes its codes from 16 bytes of it.
  template <int kBits, class Put>
  static HWY_INLINE void walk(const uint8_t* row, int64_t bytes, int64_t count, const Put& put) {
    constexpr int kCount = trellis::codes_in_state(kBits);
    const hn::Repartition<uint8_t, FloatTag> as_bytes;
    const hn::Repartition<uint16_t, FloatTag> as_words;
    const auto is_scale = (hn::Iota(as_words, 0) & hn::Set(as_words, 7)) == hn::Zero(as_words);
    const auto last_word = hn::Set(as_words, row[bytes - 2] | row[bytes - 1] << 8);
    const Codes lane_bits =
        hn::Iota(kLanesOf<uint32_t>, 0) * splat_bits(kBits) + splat_bits(16 - (kCount - 1) * kBits);
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t start = std::min(i * kBits / 16 * 2, bytes - CodeStream::kWindowBytes);
      auto window = hn::BitCast(as_words, hn::LoadDup128(as_bytes, row + start));
      if (start == 0) window = hn::IfThenElse(is_scale, last_word, window);
      // Unless vectors end inside a byte, only the last of these lines stays in the loop.
      const Codes bit = lane_bits + splat_bits(kLanes * kBits % 8 == 0 ? 0 : i * kBits % 8);
      const Codes four = hn::ShiftRight<3>(bit) * splat_bits(0x01010101) + splat_bits(0x03020100);
      const auto picks = hn::BitCast(as_bytes, four) + hn::Set(as_bytes, i * kBits / 8 - start);
      const Codes codes = hn::BitCast(kLanesOf<uint32_t>,
                                      hn::TableLookupBytes(hn::BitCast(as_bytes, window), picks));
      const Codes states = reversed<kBits, kCount, kCount>(codes >> (bit & splat_bits(7)));
      put(i, kCount * kBits == trellis::kStateBits ? states : states & splat_bits(0xFFFF));
    }
  }

  static int64_t decode_vectors(const RowFormat& f, const RowBytes& row, Output to) {
    const uint8_t* stored = row.plane[kCodes];
    const int64_t bytes = code_bytes(f);
    if (bytes < CodeStream::kWindowBytes) return 0;
    const int64_t count = f.width / kLanes * kLanes;
    const Floats scale = splat_element(F16{static_cast<uint16_t>(stored[0] | stored[1] << 8)});
    const float* bias = trellis::bias_of(f, row.id);
    const auto put = [&](int64_t i, Codes states) HWY_ATTR {
      to.put(i, hn::MulAdd(values_of(states), scale, load_floats<float>(bias, i)));
    };
    switch (f.bits) {
      case 1: walk<1>(stored, bytes, count, put); break;
      case 2: walk<2>(stored, bytes, count, put); break;
      case 3: walk<3>(stored, bytes, count, put); break;
      case 4: walk<4>(stored, bytes, count, put); break;
      case 5: walk<5>(stored, bytes, count, put); break;
      case 6: walk<6>(stored, bytes, count, put); break;
      case 7: walk<7>(stored, bytes, count, put); break;
      default:
        for (int64_t i = 0; i < count; i += kLanes) {
          Codes older = load_byte_codes(stored + trellis::kScaleBytes + i - 1);
          if (i == 0) {
            older = hn::IfThenElse(hn::FirstN(kLanesOf<uint32_t>, 1), splat_bits(stored[bytes - 1]),
                                   older);
          }
          put(i, hn::ShiftLeft<8>(older) | load_byte_codes(stored + trellis::kScaleBytes + i));
        }
    }
    return count;
  }

#elif ENGRAM_FOR_CUDA
  static __device__ Floats<8> read_eight(const RowFormat& f, const RowBytes& row, int i) {
    const uint8_t* stored = row.plane[kCodes];
    const int bits = f.bits;
    const int at = i / 8 * bits;
    const int ring_bytes = f.width / 8 * bits;
    uint32_t before = 0;  // the 16 bits of the ring up to these codes
    uint64_t codes = 0;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      before |= stored[at + j < trellis::kScaleBytes ? ring_bytes + at + j : at + j] << 8 * j;
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (j < bits) codes |= uint64_t{stored[trellis::kScaleBytes + at + j]} << 8 * j;
    }
    const float scale = scale_of(row);
    Floats<8> x = Floats<8>::read(trellis::bias_of(f, row.id) + i);

    const uint32_t mask = (1U << bits) - 1;
    uint32_t state = 0;
#pragma unroll 1
    for (int j = 0; j < trellis::kStateBits - bits; j += bits) {
      state |= (before >> (trellis::kStateBits - bits - j) & mask) << j;
    }
#pragma unroll
    for (int j = 0; j < 8; ++j, codes >>= bits) {
      state = trellis::next_state(state, bits, codes & mask);
      x[j] = fmaf(trellis::value_of(state), scale, x[j]);
    }
    return x;
  }
#endif
};
