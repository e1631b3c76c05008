// How the rows of a table or a projection are stored: one traits struct for each format.
#pragma once

#include <cmath>

#include "base/numbers.hpp"

namespace engram {

enum class Encoding : int32_t {
  kF32,
  kF16,
  kBf16,
  kFp8,        // e4m3 codes
  kFp8Blocks,  // e4m3 codes, and a scale for each group
  kFp4Blocks,  // e2m1 codes, low nibble first, and a scale for each group: NVFP4 and MXFP4
  kAffine,     // MLX: a little-endian bit stream, and a scale and a bias for each group
  kGgufQ4_0,
  kGgufQ4_1,
  kGgufQ5_0,
  kGgufQ5_1,
  kGgufQ8_0,
  kGgufIq4Nl,
  kGgufMxfp4,
};

/// For float32, float16 or bfloat16 elements.
inline Encoding plain_encoding(DType dtype) {
  if (dtype == DType::kF32) return Encoding::kF32;
  return dtype == DType::kBf16 ? Encoding::kBf16 : Encoding::kF16;
}

struct RowFormat {
  Encoding encoding = Encoding::kF32;
  int32_t width = 0;                // elements in a row
  int32_t group = 0;                // elements that share an entry of the scale plane
  int32_t bits = 0;                 // of a kAffine code
  DType scale_type = DType::kNone;  // of the scale and bias planes
  float scale = 1.0F;               // of the whole tensor, applied last
};

/// A row's bytes lie in up to three arrays, at any alignment. A row of zero bytes decodes to zeros.
enum Plane : int { kCodes, kScales, kBiases, kPlanes };

struct RowBytes {
  const uint8_t* plane[kPlanes];
};

// Each traits struct gives the bytes of a row's codes, the planes it uses, and one element.

template <class T>
struct PlainRows {
  static constexpr int kUsedPlanes = 1;
  static ENGRAM_HD int64_t code_bytes(const RowFormat& f) { return f.width * int64_t{sizeof(T)}; }
  static ENGRAM_HD float element(const RowFormat& /*f*/, const RowBytes& row, int i) {
    return load_element<T>(row.plane[kCodes], i);
  }
};

ENGRAM_HD float group_entry(const RowFormat& f, const RowBytes& row, Plane plane, int i) {
  return load_float(f.scale_type, row.plane[plane], i / f.group);
}

struct Fp8BlockRows {
  static constexpr int kUsedPlanes = 2;
  static ENGRAM_HD int64_t code_bytes(const RowFormat& f) { return f.width; }
  static ENGRAM_HD float element(const RowFormat& f, const RowBytes& row, int i) {
    return to_float(E4M3{row.plane[kCodes][i]}) * group_entry(f, row, kScales, i);
  }
};

struct Fp4BlockRows {
  static constexpr int kUsedPlanes = 2;
  static ENGRAM_HD int64_t code_bytes(const RowFormat& f) { return ceil_div(f.width, 2); }
  static ENGRAM_HD float element(const RowFormat& f, const RowBytes& row, int i) {
    const E2M1 code{static_cast<uint8_t>(packed_code(row.plane[kCodes], 4, i))};
    return to_float(code) * group_entry(f, row, kScales, i);
  }
};

struct AffineRows {
  static constexpr int kUsedPlanes = 3;
  static ENGRAM_HD int64_t code_bytes(const RowFormat& f) {
    return ceil_div(int64_t{f.width} * f.bits, 8);
  }
  static ENGRAM_HD float element(const RowFormat& f, const RowBytes& row, int i) {
    const auto code = static_cast<float>(packed_code(row.plane[kCodes], f.bits, i));
    return fmaf(code, group_entry(f, row, kScales, i), group_entry(f, row, kBiases, i));
  }
};

/// GGUF rows are whole blocks of 32 elements, each with its scale inside.
template <class Block>
struct GgufRows {
  static constexpr int kUsedPlanes = 1;
  static ENGRAM_HD int64_t code_bytes(const RowFormat& f) {
    return int64_t{f.width / 32} * Block::kBytes;
  }
  static ENGRAM_HD float element(const RowFormat& /*f*/, const RowBytes& row, int i) {
    return Block::element(row.plane[kCodes] + int64_t{i >> 5} * Block::kBytes, i & 31);
  }
};

/// Elements 0 to 15 of a block are the low nibbles of 16 bytes, and 16 to 31 the high ones.
ENGRAM_HD int gguf_nibble(const uint8_t* codes, int i) {
  return (codes[i & 15] >> (i < 16 ? 0 : 4)) & 15;
}

/// Q4_0, Q4_1, Q5_0, Q5_1: a float16 scale, maybe a float16 minimum, maybe 32 fifth bits, nibbles.
template <int kBits, bool kHasMinimum>
struct GgufLinearBlock {
  static constexpr int kFifthBitsAt = kHasMinimum ? 4 : 2;
  static constexpr int kNibblesAt = kFifthBitsAt + (kBits == 5 ? 4 : 0);
  static constexpr int kBytes = kNibblesAt + 16;
  static ENGRAM_HD float element(const uint8_t* block, int i) {
    int code = gguf_nibble(block + kNibblesAt, i);
    if (kBits == 5) code |= static_cast<int>(packed_code(block + kFifthBitsAt, 1, i)) << 4;
    const float scale = load_element<F16>(block, 0);
    if (kHasMinimum) return static_cast<float>(code) * scale + load_element<F16>(block, 1);
    return static_cast<float>(code - (1 << (kBits - 1))) * scale;
  }
};

struct GgufQ8Block {
  static constexpr int kBytes = 34;
  static ENGRAM_HD float element(const uint8_t* block, int i) {
    return static_cast<float>(static_cast<int8_t>(block[2 + i])) * load_element<F16>(block, 0);
  }
};

struct GgufIq4NlBlock {
  static constexpr int kBytes = 18;
  // The format's 16 levels as signed bytes, lowest first. Integers need no table in device memory.
  static constexpr uint64_t kLowLevels = 0xF6EADDCFBFAD9881;   // -127 -104 -83 -65 -49 -35 -22 -10
  static constexpr uint64_t kHighLevels = 0x7159453526190D01;  // 1 13 25 38 53 69 89 113
  static ENGRAM_HD float element(const uint8_t* block, int i) {
    const int code = gguf_nibble(block + 2, i);
    const uint64_t levels = code < 8 ? +kLowLevels : +kHighLevels;
    const auto level = static_cast<int8_t>(levels >> (8 * (code & 7)));
    return static_cast<float>(level) * load_element<F16>(block, 0);
  }
};

struct GgufMxfp4Block {
  static constexpr int kBytes = 17;
  static ENGRAM_HD float element(const uint8_t* block, int i) {
    return to_float(E2M1{static_cast<uint8_t>(gguf_nibble(block + 1, i))}) *
           to_float(E8M0{block[0]});
  }
};

/// Calls `visit` with the traits struct of an encoding.
template <class Visit>
decltype(auto) with_row_traits(Encoding encoding, Visit&& visit) {
  switch (encoding) {
    case Encoding::kF32: break;
    case Encoding::kF16: return visit(PlainRows<F16>{});
    case Encoding::kBf16: return visit(PlainRows<Bf16>{});
    case Encoding::kFp8: return visit(PlainRows<E4M3>{});
    case Encoding::kFp8Blocks: return visit(Fp8BlockRows{});
    case Encoding::kFp4Blocks: return visit(Fp4BlockRows{});
    case Encoding::kAffine: return visit(AffineRows{});
    case Encoding::kGgufQ4_0: return visit(GgufRows<GgufLinearBlock<4, false>>{});
    case Encoding::kGgufQ4_1: return visit(GgufRows<GgufLinearBlock<4, true>>{});
    case Encoding::kGgufQ5_0: return visit(GgufRows<GgufLinearBlock<5, false>>{});
    case Encoding::kGgufQ5_1: return visit(GgufRows<GgufLinearBlock<5, true>>{});
    case Encoding::kGgufQ8_0: return visit(GgufRows<GgufQ8Block>{});
    case Encoding::kGgufIq4Nl: return visit(GgufRows<GgufIq4NlBlock>{});
    case Encoding::kGgufMxfp4: return visit(GgufRows<GgufMxfp4Block>{});
  }
  return visit(PlainRows<float>{});
}

/// Element i of a row. Every backend gives this float32 value, rounded once to its output type.
template <class Traits>
ENGRAM_HD float decode_element(const RowFormat& format, const RowBytes& row, int i) {
  return Traits::element(format, row, i) * format.scale;
}

/// The bytes that one row has in a plane; 0 if the format does not use it.
inline int64_t plane_bytes(const RowFormat& format, int plane) {
  return with_row_traits(format.encoding, [&]<class Traits>(Traits) -> int64_t {
    if (plane == kCodes) return Traits::code_bytes(format);
    if (plane >= Traits::kUsedPlanes) return 0;
    return bytes_of(format.scale_type, ceil_div(format.width, format.group));
  });
}

inline int64_t row_bytes(const RowFormat& format) {
  return plane_bytes(format, kCodes) + plane_bytes(format, kScales) + plane_bytes(format, kBiases);
}

}  // namespace engram
