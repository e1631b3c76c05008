#include <charconv>
#include <utility>

#include "base/error.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"

namespace engram {
namespace {

StoredTensor find_any(const Container& container, const std::string& stem,
                      std::initializer_list<const char*> suffixes) {
  for (const char* suffix : suffixes) {
    if (container.has(stem + suffix)) return container.get(stem + suffix);
  }
  return {};
}

/// The shard's own tensor, or else the one that all shards of its table share.
StoredTensor find_shared(const Container& container, const std::string& stem,
                         const std::string& table, const char* suffix) {
  return container.find((container.has(stem + suffix) ? stem : table) + suffix);
}

/// The factor of the whole tensor. Takes it out of parts.scales if that is where it is.
float tensor_scale(const Container& container, const std::string& stem, const std::string& table,
                   MatrixParts& parts) {
  if (parts.codes.dtype == DType::kE4M3) {
    if (!parts.scales) parts.scales = container.get(table + ".weight_scale");
    if (parts.scales.shape.elements() != 1 || !is_float(parts.scales.dtype)) return 1;
    return read_floats(std::exchange(parts.scales, {}), 1)[0];
  }
  // llama.cpp keeps the factor of an NVFP4 matrix beside its blocks, and so maybe in another part.
  if (parts.codes.blocks != nullptr) {
    if (!parts.scales && parts.codes.type == "NVFP4" && !container.unread.empty()) {
      container.get(stem + ".scale");  // throws
    }
    return parts.scales ? read_floats(std::exchange(parts.scales, {}), 1)[0] : 1;
  }
  // NVFP4. compressed-tensors stores the inverse, and MLX, whose scales are plain bytes, nothing.
  if (const auto inverse = find_shared(container, stem, table, ".weight_global_scale")) {
    return 1 / read_floats(inverse, 1)[0];
  }
  if (const auto scale = find_shared(container, stem, table, ".weight_scale_2")) {
    return read_floats(scale, 1)[0];
  }
  if (parts.scales.dtype == DType::kE4M3) container.get(table + ".weight_scale_2");  // throws
  return 1;
}

MatrixParts find_parts(const Container& container, const std::string& stem,
                       const std::string& table) {
  MatrixParts parts{.shapes_only = container.shapes_only};
  const bool packed = container.has(stem + ".weight_packed");
  parts.codes = container.get(stem + (packed ? ".weight_packed" : ".weight"));
  if (!is_float(parts.codes.dtype)) {
    parts.scales =
        find_any(container, stem, {".weight_scale", ".weight_scale_inv", ".scales", ".scale"});
    parts.biases = container.find(stem + ".biases");
    parts.scale = tensor_scale(container, stem, table, parts);
    const Json block = container.config["quantization_config"]["weight_block_size"];
    if (parts.codes.dtype == DType::kE4M3 && block.size() == 2) {
      parts.block_rows = block.integers(1, INT32_MAX)[0];
      parts.block_columns = block.integers(1, INT32_MAX)[1];
    }
  }
  return parts;
}

/// One more than the highest number that follows `prefix` in a tensor's name.
int64_t count_shards(const Container& container, const std::string& prefix) {
  int64_t count = 0;
  for (const std::string& name : container.names(prefix)) {
    uint32_t number = 0;
    const auto result =
        std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
    if (result.ec == std::errc{}) count = std::max(count, int64_t{number} + 1);
  }
  if (count > limits::kShards) {
    bad_checkpoint("{}: the table has {} shards, more than the limit of {}", container.path, count,
                   limits::kShards);
  }
  return count;
}

bool same_format(const RowFormat& a, const RowFormat& b) {
  return a.encoding == b.encoding && a.group == b.group && a.bits == b.bits &&
         a.scale_type == b.scale_type && a.scale == b.scale;
}

StoredMatrix join(const std::vector<StoredMatrix>& shards) {
  StoredMatrix table{.format = shards[0].format, .shard_rows = shards[0].shard_rows};
  bool even = true;
  for (const StoredMatrix& shard : shards) {
    if (shard.rows == 0) continue;
    even = even && table.rows % table.shard_rows == 0 && shard.rows <= table.shard_rows;
    table.rows += std::min(shard.rows, limits::kElements - table.rows);
    table.shards.push_back(shard.shards[0]);
    table.shard_ends.push_back(table.rows);
  }
  if (even) table.shard_ends.clear();
  return table;
}

}  // namespace

StoredMatrix read_matrix(const Container& container, const std::string& stem, int64_t rows,
                         int64_t width) {
  const MatrixParts parts = find_parts(container, stem, stem);
  if (parts.codes.shape.rank() == 2 && parts.codes.shape[0] != rows) {  // before any is decoded
    bad_checkpoint("{}: {}.weight has {} rows, but this layer needs {}", container.path, stem,
                   parts.codes.shape[0], rows);
  }
  return matrix_of(parts, static_cast<int32_t>(width));
}

StoredMatrix read_table(const Container& container, const std::string& stem, int64_t rows,
                        int32_t width) {
  std::string prefix;
  int64_t count = 0;
  for (const char* separator : {".shard_", ".shards.", "."}) {
    if (count == 0) count = count_shards(container, prefix = stem + separator);
  }
  std::vector<StoredMatrix> shards;
  for (int64_t k = 0; k < std::max<int64_t>(count, 1); ++k) {
    const std::string name = count == 0 ? stem : prefix + std::to_string(k);
    const StoredMatrix& shard =
        shards.emplace_back(table_matrix_of(find_parts(container, name, stem), width));
    if (!same_format(shard.format, shards[0].format)) {
      bad_checkpoint("{}: {} is {} with the scale {}, but must be like the first shard: {} with {}",
                     container.path, name, name_of(shard.format), shard.format.scale,
                     name_of(shards[0].format), shards[0].format.scale);
    }
  }
  StoredMatrix table = join(shards);
  if (table.rows < rows) {
    bad_checkpoint("{}: the table {} has {} rows, but a head's range ends at {}{}", container.path,
                   stem, table.rows, rows,
                   count == 0 ? "" : fmt::format("; is {}{} missing?", prefix, count));
  }
  return table;
}

}  // namespace engram
