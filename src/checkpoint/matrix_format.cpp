#include <bit>
#include <cmath>

#include "base/error.hpp"
#include "checkpoint/matrix.hpp"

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
  if (parts.codes.dtype == DType::kE2M1) return Encoding::kFp4Blocks;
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
  // Quantizers use powers of two, and at most one of those fits two or more blocks.
  const auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(length, count)));
  if (count > 1 && ceil_div(length, power) == count) return power;
  return length % count == 0 ? length / count : 0;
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

StoredMatrix one_shard(const StoredTensor& codes, const RowFormat& format) {
  return {.format = format,
          .rows = codes.shape[0],
          .shard_rows = std::max<int64_t>(codes.shape[0], 1),
          .shards = {{codes.extent}}};
}

StoredMatrix block_matrix_of(const MatrixParts& parts, int32_t width) {
  const StoredTensor& codes = parts.codes;
  const GgufType& type = *codes.blocks;
  if (codes.shape[1] != width || width % type.block != 0) refuse_width(codes, width);
  RowFormat format{
      .encoding = type.encoding.value_or(Encoding::kF32), .width = width, .scale = parts.scale};
  if (type.encoding) return one_shard(codes, format);
  if (type.lacks_codebook) {
    bad_checkpoint(
        "{} has the type {}, but FlashEngram was built without ggml's codebooks; run `pip install "
        "gguf`, and build it again with -DENGRAM_GGUF_CODEBOOKS=ON",
        codes.where(), type.name);
  }
  const StoredTensor decoded = allocate_tensor(codes.name, DType::kF32, codes.shape);
  const int64_t blocks = parts.shapes_only ? 0 : codes.shape.elements() / type.block;
  for (int64_t b = 0; b < blocks; ++b) {
    type.decode(codes.data() + b * type.block_bytes,
                decoded.extent.data.as<float>() + b * type.block);
  }
  return one_shard(decoded, format);
}

}  // namespace

StoredMatrix matrix_of(const MatrixParts& parts, int32_t width) {
  const StoredTensor& codes = parts.codes;
  if (codes.shape.rank() != 2) refuse_width(codes, width);
  if (!std::isfinite(parts.scale)) {
    bad_checkpoint("{} has the scale {}, but it must be finite", codes.where(), parts.scale);
  }
  if (codes.blocks != nullptr) return block_matrix_of(parts, width);
  const bool known = is_float(codes.dtype) || codes.dtype == DType::kE4M3 ||
                     codes.dtype == DType::kE2M1 || codes.dtype == DType::kU8 ||
                     codes.dtype == DType::kU32;
  if (!known) {
    bad_checkpoint("{} has the type {}, which is not supported for a table or a projection",
                   codes.where(), codes.type);
  }
  const int bits = code_bits(codes, width);
  StoredMatrix matrix = one_shard(
      codes, {.encoding = encoding_of(parts, bits), .width = width, .scale = parts.scale});
  if (matrix.format.encoding == Encoding::kAffine) matrix.format.bits = bits;
  if (parts.scales && !is_float(codes.dtype)) add_scales(parts, matrix);
  return matrix;
}

StoredMatrix table_matrix_of(const MatrixParts& parts, int32_t width) {
  if (parts.codes.blocks != nullptr && !parts.codes.blocks->encoding) {
    bad_checkpoint(
        "{} has the type {}, but a GGUF table must be IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, "
        "MXFP4, BF16, F16 or F32",
        parts.codes.where(), parts.codes.type);
  }
  StoredMatrix table = matrix_of(parts, width);
  if (table.rows_per_scale != 1) {
    bad_checkpoint("{} has the shape {}, but each of the table's {} rows must have its own scales",
                   parts.scales.where(), parts.scales.shape.text(), table.rows);
  }
  return table;
}

void view_as_blocks(StoredTensor& codes, const std::string& gguf_type, int64_t width) {
  const GgufType* type = gguf_type_named(gguf_type);
  if (type == nullptr || type->block == 0) {
    bad_checkpoint("{}: the GGUF type '{:.40}' is not supported", codes.where(), gguf_type);
  }
  const bool whole = codes.dtype == DType::kU8 && codes.shape.rank() == 2 &&
                     codes.shape[1] % type->block_bytes == 0;
  const int64_t found = whole ? codes.shape[1] / type->block_bytes * type->block : 0;
  if (found == 0 || (width != 0 && found != width)) {
    bad_checkpoint(
        "{} is {} {}, but must be uint8 rows of {} blocks, {} bytes for each {} elements",
        codes.where(), codes.type, codes.shape.text(), type->name, type->block_bytes, type->block);
  }
  codes = {codes.name, type->name, DType::kNone, type, {codes.shape[0], found}, codes.extent};
}

std::optional<DType> plain_type_of(const RowFormat& format) {
  switch (format.encoding) {
    case Encoding::kF32: return DType::kF32;
    case Encoding::kF16: return DType::kF16;
    case Encoding::kBf16: return DType::kBf16;
    default: return {};
  }
}

DType dtype_of(const StoredMatrix& matrix, DType fallback) {
  return plain_type_of(matrix.format).value_or(is_float(fallback) ? fallback : DType::kF32);
}

}  // namespace engram
