#include <algorithm>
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

/// The size of the blocks that cut `length` into `count`, where the last may be short. It is the
/// first of `likely` that does. Else it is the one size that does among an even cut and the powers
/// of two, which quantizers use. It is 0 if there is none, and -1 if there are two.
int64_t block_size(int64_t length, int64_t count, std::initializer_list<int64_t> likely = {}) {
  if (count < 1 || count >= length) return count == length ? 1 : 0;
  if (count == 1) return length;
  for (const int64_t size : likely) {
    if (size > 0 && ceil_div(length, size) == count) return size;
  }
  const int64_t even = length % count == 0 ? length / count : 0;
  const auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(length, count)));
  if (ceil_div(length, power) != count) return even;
  return even == 0 || even == power ? power : -1;
}

int64_t group_size(const MatrixParts& parts, const RowFormat& format, int64_t groups) {
  const DType type = parts.scales.dtype;
  const bool nvfp4 =
      format.encoding == Encoding::kFp4Blocks && (type == DType::kE4M3 || type == DType::kU8);
  const bool mx = type == DType::kE8M0 || type == DType::kU8;
  const bool even =
      format.encoding == Encoding::kAffine && groups > 0 && format.width % groups == 0;
  return block_size(
      format.width, groups,
      {parts.block_columns, nvfp4 ? 16 : 0, mx ? 32 : 0, even ? format.width / groups : 0});
}

/// Quantizers scale each row on its own, or square blocks.
bool is_usual_plane(int64_t rows, int64_t width, int64_t row_blocks, int64_t groups) {
  if (row_blocks == rows) return groups <= width;
  const int64_t side = block_size(width, groups);
  return side > 0 && ceil_div(rows, side) == row_blocks;
}

void find_blocks(const MatrixParts& parts, StoredMatrix& matrix) {
  const Shape& shape = parts.scales.shape;
  const int64_t rows = matrix.rows;
  const int64_t width = matrix.format.width;
  int64_t group = 0;
  int64_t block_rows = 0;
  if (shape.rank() == 2 || (shape.rank() == 1 && (shape[0] == 1 || shape[0] == rows))) {
    group = group_size(parts, matrix.format, shape.rank() == 2 ? shape[1] : 1);
    block_rows = block_size(rows, shape[0], {parts.block_rows, group});
    // Of two widths that fit, the one that makes the blocks square.
    if (group < 0 && block_rows > 1 && shape[0] > 1)
      group = block_size(width, shape[1], {block_rows});
  }
  const bool transposed = shape.rank() == 2 && block_rows != parts.block_rows && shape[0] != rows &&
                          !is_usual_plane(rows, width, shape[0], shape[1]) &&
                          is_usual_plane(rows, width, shape[1], shape[0]);
  if (block_rows == 0 || group == 0 || transposed) {
    bad_checkpoint("{} has the shape {}, which {} {} rows of {} elements{}", parts.scales.where(),
                   shape.text(), transposed ? "is transposed for" : "does not divide", rows, width,
                   transposed ? "" : " into blocks");
  }
  if (block_rows < 0 || group < 0) {
    bad_checkpoint(
        "{} has the shape {}, which divides {} rows of {} elements both evenly and with a short "
        "last block; state quantization_config.weight_block_size, or repeat the scales for "
        "smaller blocks",
        parts.scales.where(), shape.text(), rows, width);
  }
  matrix.rows_per_scale = block_rows;
  matrix.format.group = static_cast<int32_t>(group);
}

/// Writers that lack the 8-bit floating-point types store scales as bytes.
DType type_of_scale_bytes(const StoredTensor& scales, const RowFormat& format) {
  if (format.encoding != Encoding::kFp4Blocks) return DType::kE8M0;
  if (format.group == 16) return DType::kE4M3;
  if (format.group > 16 && format.group == std::min(format.width, 32)) return DType::kE8M0;
  bad_checkpoint("{} has a byte for each {} elements, but NVFP4 has one for 16, and MXFP4 for 32",
                 scales.where(), format.group);
}

DType scale_type_of(const StoredTensor& scales, const RowFormat& format) {
  if (scales.dtype == DType::kU8) return type_of_scale_bytes(scales, format);
  if (!is_float(scales.dtype) && scales.dtype != DType::kE4M3 && scales.dtype != DType::kE8M0) {
    bad_checkpoint("{} has the type {}, but scales must be floating-point", scales.where(),
                   scales.type);
  }
  return scales.dtype;
}

void add_scales(const MatrixParts& parts, StoredMatrix& matrix) {
  const StoredTensor& scales = parts.scales;
  RowFormat& format = matrix.format;
  find_blocks(parts, matrix);
  format.scale_type = scale_type_of(scales, format);
  const bool nvfp4 = format.encoding == Encoding::kFp4Blocks && format.scale_type == DType::kE4M3;
  if (nvfp4 && !parts.missing_factor.empty()) bad_checkpoint("{}", parts.missing_factor);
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

void expect_no_spare_plane(const MatrixParts& parts) {
  const StoredTensor& codes = parts.codes;
  const bool words = codes.dtype == DType::kU8 || codes.dtype == DType::kU32;
  const bool plain = is_float(codes.dtype) || codes.blocks != nullptr;
  const bool biases = parts.biases && !words;
  if (!biases && !(plain && parts.scales)) return;
  bad_checkpoint("{}: {} takes no {}", (biases ? parts.biases : parts.scales).where(), codes.type,
                 biases ? "biases" : "scales");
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
  if (parts.shapes_only) return one_shard(decoded, format);
  const auto bytes = codes.read();
  const int64_t blocks = codes.shape.elements() / type.block;
  for (int64_t b = 0; b < blocks; ++b) {
    type.decode(bytes.get() + b * type.block_bytes,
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
  expect_no_spare_plane(parts);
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
  if (parts.scales) add_scales(parts, matrix);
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
