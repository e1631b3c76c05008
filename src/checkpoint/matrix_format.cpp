#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.hpp"
#include "checkpoint/matrix.hpp"
#include "formats/encoding.hpp"
#include "formats/read_plane.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

constexpr int64_t kMostConstants = 1 << 24;  // elements in one tensor

[[noreturn]] void refuse_width(const StoredTensor& codes, int32_t width) {
  bad_checkpoint("{} is {} of the shape {}, which does not make rows of {} elements", codes.where(),
                 codes.type, codes.shape.text(), width);
}

/// Without the type and the group of its scales.
RowFormat format_of(const MatrixParts& parts, int32_t width) {
  const StoredTensor& codes = parts.codes;
  if (codes.blocks != nullptr) {
    if (codes.shape[1] != width || width % codes.blocks->block != 0) refuse_width(codes, width);
    return {codes.blocks->encoding, width};
  }
  StoredTypes types{width, codes.dtype, codes.shape[1] * bits_of(codes.dtype)};
  if (parts.scales) types.scales = parts.scales.dtype;
  if (parts.biases) types.biases = parts.biases.dtype;
  const std::optional<RowFormat> format = recognise_format(types, parts.named);
  if (!format && !parts.named && codes.dtype != DType::kU8 && codes.dtype != DType::kU32) {
    bad_checkpoint("{} has the type {}, which is not supported for a table or a projection",
                   codes.where(), codes.type);
  }
  if (!format || 8 * plane_bytes(*format, kCodes) != types.row_bits) refuse_width(codes, width);
  return *format;
}

/// Throws unless the parts are just the planes that the format has.
void expect_planes(const MatrixParts& parts, const RowFormat& format) {
  const StoredTensor& codes = parts.codes;
  const int planes = entry_of(format.encoding).planes;
  const int64_t bits = 8 * plane_bytes(format, kCodes) / std::max(format.width, 1);
  if (planes > kScales && !parts.scales) {
    bad_checkpoint("{} holds {}-bit codes, but their scales are missing", codes.where(), bits);
  }
  if (planes > kBiases && !parts.biases) {
    bad_checkpoint("{} holds {}-bit codes with {} scales, but their biases are missing",
                   codes.where(), bits, parts.scales.type);
  }
  if (planes <= kBiases && parts.biases) {
    bad_checkpoint("{}: {} takes no biases", parts.biases.where(), codes.type);
  }
  if (planes <= kScales && parts.scales) {
    bad_checkpoint("{}: {} takes no scales", parts.scales.where(), codes.type);
  }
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
  const bool mx = type == DType::kE8M0 || type == DType::kU8;
  const int64_t usual = entry_of(format.encoding).usual_group(format, type, groups);
  return block_size(format.width, groups, {parts.block_columns, usual, mx ? 32 : 0});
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

DType scale_type_of(const StoredTensor& scales, const RowFormat& format) {
  if (scales.dtype == DType::kU8) {
    return entry_of(format.encoding).type_of_scale_bytes(format, scales.where());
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
  find_blocks(parts, matrix);
  format.scale_type = scale_type_of(scales, format);
  if (has_tensor_scale(format) && !parts.missing_factor.empty()) {
    bad_checkpoint("{}", parts.missing_factor);
  }
  matrix.shards[0][kScales] = scales.extent;
  const StoredTensor& biases = parts.biases;
  if (!biases) return;
  if (!is_float(biases.dtype) || biases.dtype != scales.dtype || biases.shape != scales.shape) {
    bad_checkpoint(
        "{} is {} {} and its scales are {} {}, but both must be floating-point and alike",
        biases.where(), biases.type, biases.shape.text(), scales.type, scales.shape.text());
  }
  matrix.shards[0][kBiases] = biases.extent;
}

void add_constants(const MatrixParts& parts, StoredMatrix& matrix) {
  const RowFormat& format = matrix.format;
  const FormatEntry& entry = entry_of(format.encoding);
  if (entry.constant_names.empty()) return;
  if (!parts.constant) {
    bad_checkpoint("{} is {}, which needs the tensors {} beside it", parts.codes.where(),
                   name_of(format), fmt::join(entry.constant_names, ", "));
  }
  const auto constants = std::make_shared<FormatConstants>();
  for (const char* name : entry.constant_names) {
    const StoredTensor tensor = parts.constant(name);
    if (tensor.dtype == DType::kNone || tensor.shape.elements() > kMostConstants) {
      bad_checkpoint("{} is {} {}, but must be plain numbers, and at most {}", tensor.where(),
                     tensor.type, tensor.shape.text(), kMostConstants);
    }
    if (parts.shapes_only) continue;
    const Extent bytes = in_memory(tensor.extent, bytes_of(tensor.dtype, tensor.shape.elements()));
    constants->tensors.push_back(Tensor::dense(bytes.data, tensor.dtype, tensor.shape));
    constants->owners.push_back(bytes.owner);
  }
  if (!parts.shapes_only) set_constants(matrix, constants, parts.codes.where());
}

StoredMatrix one_shard(const StoredTensor& codes, const RowFormat& format) {
  return {.format = format,
          .rows = codes.shape[0],
          .shard_rows = std::max<int64_t>(codes.shape[0], 1),
          .shards = {{codes.extent}}};
}

/// In its own format, whether kernels read that or not.
StoredMatrix stored_matrix_of(const MatrixParts& parts, int32_t width) {
  const StoredTensor& codes = parts.codes;
  if (codes.shape.rank() != 2) refuse_width(codes, width);
  if (!std::isfinite(parts.scale)) {
    bad_checkpoint("{} has the scale {}, but it must be finite", codes.where(), parts.scale);
  }
  StoredMatrix matrix = one_shard(codes, format_of(parts, width));
  matrix.format.scale = parts.scale;
  expect_planes(parts, matrix.format);
  if (parts.scales) add_scales(parts, matrix);
  add_constants(parts, matrix);
  return matrix;
}

/// The tensor's scale stays a factor, so that each product is rounded as it would have been.
StoredMatrix decoded(const MatrixParts& parts, StoredMatrix stored) {
  const StoredTensor& codes = parts.codes;
  if (const char* cause = entry_of(stored.format.encoding).unavailable) {
    bad_checkpoint("{} has the type {}, but {}", codes.where(), codes.type, cause);
  }
  const int32_t width = stored.format.width;
  const StoredTensor values = allocate_tensor(codes.name, DType::kF32, {stored.rows, width});
  stored.format.scale = 1;
  if (!parts.shapes_only) {
    decode_rows(in_memory(stored), 0, stored.rows, DType::kF32, values.extent.data.as<void>());
  }
  return one_shard(values, {.encoding = Encoding::kF32, .width = width, .scale = parts.scale});
}

std::vector<std::string_view> gguf_table_types() {
  std::vector<std::string_view> names = {"BF16", "F16", "F32"};
  for (const FormatEntry& entry : all_formats()) {
    if (entry.gguf.name != nullptr && entry.serves_tables()) names.emplace_back(entry.gguf.name);
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace

std::optional<MatrixParts> find_named_parts(const Container& container, const std::string& prefix) {
  for (const FormatEntry& entry : all_formats()) {
    if (!entry.has_own_names() || !container.has(prefix + entry.tensor_names[kCodes])) continue;
    const auto plane = [&](int p) {
      return p < entry.planes ? container.get(prefix + entry.tensor_names[p]) : StoredTensor{};
    };
    return MatrixParts{.codes = plane(kCodes),
                       .scales = plane(kScales),
                       .biases = plane(kBiases),
                       .shapes_only = container.shapes_only,
                       .named = entry.encoding};
  }
  return {};
}

StoredMatrix matrix_of(const MatrixParts& parts, int32_t width) {
  StoredMatrix matrix = stored_matrix_of(parts, width);
  if (entry_of(matrix.format.encoding).serves_tables()) return matrix;
  return decoded(parts, std::move(matrix));
}

StoredMatrix table_matrix_of(const MatrixParts& parts, int32_t width) {
  StoredMatrix table = stored_matrix_of(parts, width);
  if (!entry_of(table.format.encoding).serves_tables()) {
    bad_checkpoint(
        "{} has the type {}, which only a projection may have; a GGUF table must be one of {}",
        parts.codes.where(), parts.codes.type, fmt::join(gguf_table_types(), ", "));
  }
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
  const FormatEntry& entry = entry_of(format.encoding);
  if (is_float(entry.code_type) && plain_encoding(entry.code_type) == format.encoding) {
    return entry.code_type;
  }
  return {};
}

DType dtype_of(const StoredMatrix& matrix, DType fallback) {
  return plain_type_of(matrix.format).value_or(is_float(fallback) ? fallback : DType::kF32);
}

}  // namespace engram
