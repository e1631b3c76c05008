// One vector form for each traits struct of formats/row_formats.hpp. It decodes as much of a row as
// it can, and the scalar traits finish the rest, so a format without one here is still right.
#include "backends/cpu/table/decode.hpp"

#include "backends/cpu/simd/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/table/decode.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/codes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

/// A row on its way out.
struct Output {
  float* out;
  float scale;

  HWY_INLINE void put(int64_t i, Floats v) const { store_floats<float>(v * splat(scale), out, i); }
};

/// Each of these gives the count of elements that it wrote.
template <class Traits>
int64_t decode_vectors(Traits /*traits*/, const RowFormat& /*f*/, const RowBytes& /*row*/,
                       Output /*to*/) {
  return 0;
}

#if ENGRAM_FULL_VECTORS
template <class T>
int64_t decode_vectors(PlainRows<T> /*traits*/, const RowFormat& f, const RowBytes& row,
                       Output to) {
  const uint8_t* codes = row.plane[kCodes];
  const int64_t count = f.width / kLanes * kLanes;
  for (int64_t i = 0; i < count; i += kLanes) {
    if constexpr (std::is_same_v<T, E4M3>) {
      to.put(i, load_e4m3(codes + i));
    } else {
      to.put(i, load_floats<T>(codes, i));
    }
  }
  return count;
}

/// Calls body(group, begin, end) for the whole vectors of each group.
template <class Body>
HWY_INLINE int64_t for_each_group(const RowFormat& f, const Body& body) {
  if (f.group % kLanes != 0 && f.group < f.width) return 0;
  const int64_t count = f.width / kLanes * kLanes;
  for (int64_t g = 0, i = 0; i < count; ++g, i += f.group) body(g, i, std::min(i + f.group, count));
  return count;
}

int64_t decode_vectors(Fp8BlockRows /*traits*/, const RowFormat& f, const RowBytes& row,
                       Output to) {
  return for_each_group(f, [&](int64_t g, int64_t i, int64_t end) HWY_ATTR {
    const Floats scale = splat(load_float(f.scale_type, row.plane[kScales], g));
    for (; i < end; i += kLanes) to.put(i, load_e4m3(row.plane[kCodes] + i) * scale);
  });
}

int64_t decode_vectors(Fp4BlockRows /*traits*/, const RowFormat& f, const RowBytes& row,
                       Output to) {
  if (Fp4BlockRows::code_bytes(f) < CodeStream::kWindowBytes) return 0;
  const CodeStream codes(row.plane[kCodes], Fp4BlockRows::code_bytes(f), 4);
  return for_each_group(f, [&](int64_t g, int64_t i, int64_t end) HWY_ATTR {
    const Floats scale = splat(load_float(f.scale_type, row.plane[kScales], g));
    for (; i < end; i += kLanes) to.put(i, e2m1_values(codes.from(i)) * scale);
  });
}

int64_t decode_vectors(AffineRows /*traits*/, const RowFormat& f, const RowBytes& row, Output to) {
  if (AffineRows::code_bytes(f) < CodeStream::kWindowBytes) return 0;
  const CodeStream codes(row.plane[kCodes], AffineRows::code_bytes(f), f.bits);
  return for_each_group(f, [&](int64_t g, int64_t i, int64_t end) HWY_ATTR {
    const Floats scale = splat(load_float(f.scale_type, row.plane[kScales], g));
    const Floats bias = splat(load_float(f.scale_type, row.plane[kBiases], g));
    for (; i < end; i += kLanes) to.put(i, hn::MulAdd(code_values(codes.from(i)), scale, bias));
  });
}

HWY_INLINE Codes gguf_nibbles(const uint8_t* codes, int i) {
  const Codes bytes = load_byte_codes(codes + (i & 15));
  return i < 16 ? bytes & splat_bits(15) : hn::ShiftRight<4>(bytes);
}

HWY_INLINE Floats gguf_half(const uint8_t* block, int index) {
  return splat_element(load<F16>(block + 2 * int64_t{index}));
}

template <int kBits, bool kHasMinimum>
HWY_INLINE Floats block_vector(GgufLinearBlock<kBits, kHasMinimum> traits, const uint8_t* block,
                               int i) {
  Codes codes = gguf_nibbles(block + traits.kNibblesAt, i);
  if (kBits == 5) {
    const Codes fifth_bits = splat_bits(load<uint32_t>(block + traits.kFifthBitsAt));
    const Codes own_bit = (fifth_bits >> hn::Iota(kLanesOf<uint32_t>, i)) & splat_bits(1);
    codes = codes | hn::ShiftLeft<4>(own_bit);
  }
  if (kHasMinimum) return hn::MulAdd(code_values(codes), gguf_half(block, 0), gguf_half(block, 1));
  return code_values(codes - splat_bits(1U << (kBits - 1))) * gguf_half(block, 0);
}

HWY_INLINE Floats block_vector(GgufQ8Block /*traits*/, const uint8_t* block, int i) {
  const auto codes = hn::PromoteTo(kLanesOf<int32_t>, load_lanes<int8_t>(block + 2 + i));
  return hn::ConvertTo(kFloats, codes) * gguf_half(block, 0);
}

HWY_INLINE Floats block_vector(GgufIq4NlBlock /*traits*/, const uint8_t* block, int i) {
  static constexpr uint64_t kLevels[] = {GgufIq4NlBlock::kLowLevels, GgufIq4NlBlock::kHighLevels};
  const Codes high_bytes = look_up_bytes(kLevels, hn::ShiftLeft<24>(gguf_nibbles(block + 2, i)));
  const auto levels = hn::ShiftRight<24>(hn::BitCast(kLanesOf<int32_t>, high_bytes));
  return hn::ConvertTo(kFloats, levels) * gguf_half(block, 0);
}

HWY_INLINE Floats block_vector(GgufMxfp4Block /*traits*/, const uint8_t* block, int i) {
  return e2m1_values(gguf_nibbles(block + 1, i)) * splat(to_float(E8M0{block[0]}));
}

template <class Block>
int64_t decode_vectors(GgufRows<Block> /*traits*/, const RowFormat& f, const RowBytes& row,
                       Output to) {
  const uint8_t* block = row.plane[kCodes];
  for (int64_t first = 0; first < f.width; first += 32, block += Block::kBytes) {
    for (int i = 0; i < 32; i += kLanes) to.put(first + i, block_vector(Block{}, block, i));
  }
  return f.width;
}
#endif

template <class Traits>
HWY_FLATTEN void decode(const RowFormat& format, const RowBytes& row, float* out) {
  auto i = static_cast<int>(decode_vectors(Traits{}, format, row, {out, format.scale}));
  for (; i < format.width; ++i) out[i] = decode_element<Traits>(format, row, i);
}

template <class From, class To>
HWY_FLATTEN void convert(const void* from, int64_t size, void* to) {
  if constexpr (std::is_same_v<From, To>) {
    memcpy(to, from, size * sizeof(To));
  } else {
    for_each_vector(size, [&](int64_t i, auto count) HWY_ATTR {
      store_floats<To>(load_floats<From>(from, i, count), to, i, count);
    });
  }
}

DecodeRow row_decoder(Encoding encoding) {
  return with_row_traits(encoding, []<class Traits>(Traits) { return &decode<Traits>; });
}

Convert converter(DType from, DType to) {
  return with_activation(from == DType::kF32 ? to : from, [&]<class T>(T) {
    if (from == to) return &convert<T, T>;
    return from == DType::kF32 ? &convert<float, T> : &convert<T, float>;
  });
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace engram::cpu {

DecodeRow row_decoder(Isa isa, Encoding encoding) {
  return ENGRAM_FOR_ISA(isa, row_decoder)(encoding);
}

Convert converter(Isa isa, DType from, DType to) {
  return ENGRAM_FOR_ISA(isa, converter)(from, to);
}

}  // namespace engram::cpu
#endif
