// GatherBlockQuantized. Sizes and positions count codes, however many of them share a byte.
#pragma once

#include "base/numbers.hpp"

namespace engram {

constexpr int kMaxGatherRank = 8;

/// One axis of the data. Position p on it moves the scale's index by (p >> shift) * scale_stride.
struct GatherAxis {
  int64_t size = 1;
  int64_t scale_stride = 0;  // 0 where the scales are broadcast
  int64_t zero_stride = 0;
  int32_t shift = 0;  // 0 but on the quantized axis; below 63
};

/// The data is [outer, rows, inner], and the output [outer, count, inner].
struct GatherOp {
  int64_t outer = 0;
  int64_t rows = 0;
  int64_t inner = 0;
  int64_t count = 0;
  DType code_type = DType::kNone;  // kU8 for every unsigned code, kI4, a float8 or kE2M1
  int32_t bits = 0;                // of a code: 2, 4 or 8
  int32_t default_zero = 0;        // without zero_points
  DType dtype = DType::kNone;      // of scales and output

  /// The fast path. If set, outer is 1, and element i of row r has the scale at
  /// r * row.scale_stride + (i >> row.shift), and its zero point likewise. A block is then 16
  /// elements or more, or the whole row. A row starts mid-byte if inner * bits is no multiple of 8.
  bool whole_rows = false;
  GatherAxis row;

  /// The general path, which is valid in either case.
  int32_t rank = 0;
  GatherAxis axes[kMaxGatherRank];

  Address data;         // a little-endian stream of outer * rows * inner codes
  IntArray indices;     // [count] int32 or int64
  Address scales;       // [scale_count]
  Address zero_points;  // a stream of codes in zero_bytes bytes, optional
  Address output;
  int64_t scale_count = 0;
  int64_t zero_bytes = 0;

  /// The row that indices[i] names, or -1 for one that reads as zeros.
  ENGRAM_HD int64_t row_at(int64_t i) const { return row_named(indices[i]); }

  ENGRAM_HD int64_t row_named(int64_t index) const {
    if (index < -rows || index >= rows) return -1;
    return index < 0 ? index + rows : index;
  }
};

/// The number that a code stands for. The switch folds away where `type` is a constant.
ENGRAM_HD float code_value(DType type, uint32_t code) {
  const auto byte = static_cast<uint8_t>(code);
  switch (type) {
    case DType::kE4M3: return to_float(E4M3{byte});
    case DType::kE4M3Fnuz: return to_float(E4M3Fnuz{byte});
    case DType::kE5M2: return to_float(E5M2{byte});
    case DType::kE5M2Fnuz: return to_float(E5M2Fnuz{byte});
    case DType::kE2M1: return to_float(E2M1{byte});
    case DType::kI4: return static_cast<float>(static_cast<int32_t>(code ^ 8) - 8);
    default: return static_cast<float>(code);
  }
}

ENGRAM_HD float zero_point_at(const GatherOp& op, int64_t i) {
  if (!op.zero_points) return static_cast<float>(op.default_zero);
  return code_value(op.code_type, packed_code(op.zero_points.as<const uint8_t>(), op.bits, i));
}

/// The indices of a scale and a zero point.
struct GatherBlock {
  int64_t scale;
  int64_t zero;
};

/// Those of element `at` of the data.
ENGRAM_HD GatherBlock block_at(const GatherOp& op, int64_t at) {
  int64_t scale = 0;
  int64_t zero = 0;
  int64_t rest = at;
  for (int32_t axis = op.rank - 1; axis >= 0; --axis) {
    const GatherAxis& a = op.axes[axis];
    const int64_t block = (rest % a.size) >> a.shift;
    scale += block * a.scale_stride;
    zero += block * a.zero_stride;
    rest /= a.size;
  }
  return {scale, zero};
}

/// Element `at` of the data, dequantized. Every backend gives this float32, rounded once.
ENGRAM_HD float dequantize_at(const GatherOp& op, int64_t at) {
  const auto [scale, zero] = block_at(op, at);
  const float code =
      code_value(op.code_type, packed_code(op.data.as<const uint8_t>(), op.bits, at));
  return (code - zero_point_at(op, zero)) * load_float(op.dtype, op.scales.as<const void>(), scale);
}

/// Element `at` of the output.
ENGRAM_HD float gathered_at(const GatherOp& op, int64_t at) {
  const int64_t slice = at / op.inner;
  const int64_t row = op.row_at(slice % op.count);
  if (row < 0) return 0.0F;
  return dequantize_at(op, (slice / op.count * op.rows + row) * op.inner + at % op.inner);
}

}  // namespace engram
