#include <bit>
#include <cmath>

#include "checkpoint/matrix.hpp"
#include "core/error.hpp"

namespace engram {
namespace {

[[noreturn]] void refuse_width(const StoredTensor& codes, int32_t width) {
  bad_checkpoint("{} is {} of the shape {}, which does not make rows of {} elements", codes.where(),
                 codes.type, codes.shape.text(), width);
}

/// The bits of one code. Integer types are only the words that hold a row's bit stream.
int code_bits(const StoredTensor& codes, int32_t width) {
  const int64_t row_bits = codes.shape[1] * bits_of(codes.dtype);
  const bool words = codes.dtype == DType::kU8 || codes.dtype == DType::kU32;
  const int64_t bits = words ? row_bits / width : bits_of(codes.dtype);
  if (bits * width != row_bits || row_bits % 8 != 0 || (words && (bits < 1 || bits > 8))) {
    refuse_width(codes, width);
  }
  return static_cast<int>(bits);
}

Encoding encoding_of(const MatrixParts& parts, int bits) {
  switch (parts.codes.dtype) {
    case DType::kF32: return Encoding::kF32;
    case DType::kF16: return Encoding::kF16;
    case DType::kBf16: return Encoding::kBf16;
    case DType::kE4M3: return parts.scales ? Encoding::kFp8Blocks : Encoding::kFp8;
    default: break;
  }
  if (!parts.scales) {
    bad_checkpoint("{} holds {}-bit codes, but their scales are missing", parts.codes.where(),
                   bits);
  }
  if (parts.biases) return Encoding::kAffine;
  // Four-bit integers that have lost their biases must not be read as floating-point codes.
  if (is_float(parts.scales.dtype) || (bits != 4 && bits != 8)) {
    bad_checkpoint("{} holds {}-bit codes with {} scales, but their biases are missing",
                   parts.codes.where(), bits, parts.scales.type);
  }
  return bits == 4 ? Encoding::kFp4Blocks : Encoding::kFp8Blocks;
}

/// The size of the blocks that cut `length` into `count`, where the last may be short; else 0.
int64_t block_size(int64_t length, int64_t count, int64_t stated) {
  if (count < 1 || count > length) return count == length ? 1 : 0;
  if (stated > 0 && count < length && ceil_div(length, stated) == count) return stated;
  if (length % count == 0) return length / count;
  const auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(length, count)));
  return ceil_div(length, power) == count ? power : 0;
}

DType scale_type_of(const StoredTensor& scales, const RowFormat& format) {
  if (scales.dtype == DType::kU8) {  // from writers that lack the 8-bit floating-point types
    const bool nvfp4 = format.encoding == Encoding::kFp4Blocks && format.group == 16;
    return nvfp4 ? DType::kE4M3 : DType::kE8M0;
  }
  if (!is_float(scales.dtype) && scales.dtype != DType::kE4M3 && scales.dtype != DType::kE8M0) {
    bad_checkpoint("{} has the type {}, but scales must be floating-point", scales.where(),
                   scales.type);
  }
  return scales.dtype;
}

void add_scales(const MatrixParts& parts, StoredMatrix& matrix) {
  const StoredTensor& scales = parts.scales;
  RowFormat& format = matrix.format;
  const int rank = scales.shape.rank();
  if (rank == 1 || rank == 2) {
    const int64_t columns = rank == 2 ? scales.shape[1] : 1;
    matrix.rows_per_scale = block_size(matrix.rows, scales.shape[0], parts.block_rows);
    format.group = static_cast<int32_t>(block_size(format.width, columns, parts.block_columns));
  }
  if (matrix.rows_per_scale == 0 || format.group == 0) {
    bad_checkpoint("{} has the shape {}, which does not divide {} rows of {} elements into blocks",
                   scales.where(), scales.shape.text(), matrix.rows, format.width);
  }
  format.scale_type = scale_type_of(scales, format);
  matrix.shards[0][kScales] = scales.extent;
  if (format.encoding != Encoding::kAffine) return;
  const StoredTensor& biases = parts.biases;
  if (!is_float(biases.dtype) || biases.dtype != scales.dtype || biases.shape != scales.shape) {
    bad_checkpoint(
        "{} is {} {} and its scales are {} {}, but both must be floating-point and alike",
        biases.where(), biases.type, biases.shape.text(), scales.type, scales.shape.text());
  }
  matrix.shards[0][kBiases] = biases.extent;
}

}  // namespace

StoredMatrix matrix_of(const MatrixParts& parts, int32_t width) {
  const StoredTensor& codes = parts.codes;
  if (codes.shape.rank() != 2) refuse_width(codes, width);
  if (!std::isfinite(parts.scale)) {
    bad_checkpoint("{} has the scale {}, but it must be finite", codes.where(), parts.scale);
  }
  const bool known = is_float(codes.dtype) || codes.dtype == DType::kE4M3 ||
                     codes.dtype == DType::kE2M1 || codes.dtype == DType::kU8 ||
                     codes.dtype == DType::kU32;
  if (!known) {
    bad_checkpoint(
        "{} has the type {}, but must be float32, bfloat16, float16, FP8 (e4m3), FP4 or packed "
        "codes",
        codes.where(), codes.type);
  }
  const int bits = code_bits(codes, width);
  StoredMatrix matrix;
  matrix.format = {.encoding = encoding_of(parts, bits), .width = width, .scale = parts.scale};
  if (matrix.format.encoding == Encoding::kAffine) matrix.format.bits = bits;
  matrix.rows = codes.shape[0];
  matrix.shard_rows = std::max<int64_t>(matrix.rows, 1);
  matrix.shards.push_back({codes.extent});
  if (parts.scales && !is_float(codes.dtype)) add_scales(parts, matrix);
  return matrix;
}

DType dtype_of(const StoredMatrix& matrix, DType fallback) {
  switch (matrix.format.encoding) {
    case Encoding::kF32: return DType::kF32;
    case Encoding::kF16: return DType::kF16;
    case Encoding::kBf16: return DType::kBf16;
    default: return is_float(fallback) ? fallback : DType::kF32;
  }
}

}  // namespace engram
