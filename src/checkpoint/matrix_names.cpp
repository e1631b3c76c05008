// The names that quantizers give a matrix's codes, scales and shards.
#include <algorithm>
#include <charconv>
#include <utility>

#include "base/error.hpp"
#include "checkpoint/accounting.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/trellis_marks.hpp"
#include "formats/encoding.hpp"

namespace engram {
namespace {

constexpr std::array kShardWords = {"shard_", "shards.", ""};

/// Each prefix is empty, or ends with a dot.
struct PartNames {
  std::string own;     // the prefix of a matrix, or of one shard
  std::string shared;  // that of the tensors that all shards share; `own` again without shards
  bool is_table = false;
  std::string codes;  // if they are not called `weight`
};

std::string codes_name(const Container& container, const std::string& prefix) {
  return prefix + (container.has(prefix + "weight_packed") ? "weight_packed" : "weight");
}

/// The shard's own tensor, or else the one that all shards of its table share.
std::string own_or_shared(const Container& container, const PartNames& names, const char* leaf) {
  return (container.has(names.own + leaf) ? names.own : names.shared) + leaf;
}

bool is_factor(const StoredTensor& tensor) {
  return is_float(tensor.dtype) && tensor.shape.elements() == 1;
}

float factor_of(const StoredTensor& tensor) { return read_floats(tensor, 1)[0]; }

/// Some readers multiply plain floats by a scale, and to others it is left over from dequantizing.
void expect_no_factor(const Container& container, const PartNames& names,
                      const StoredTensor& codes) {
  const StoredTensor scale = container.find(own_or_shared(container, names, "weight_scale"));
  if (!scale || (is_factor(scale) && factor_of(scale) == 1)) return;
  bad_checkpoint("{} is the scale of {} values, and nothing tells whether it is applied already",
                 scale.where(), codes.type);
}

void add_fp8_factor(const Container& container, const PartNames& names, MatrixParts& parts) {
  if (!parts.scales) parts.scales = container.get(names.shared + "weight_scale");
  if (is_factor(parts.scales)) parts.scale = factor_of(std::exchange(parts.scales, {}));
  const Json block = container.config["quantization_config"]["weight_block_size"];
  if (block.size() == 2) {
    parts.block_rows = block.integers(1, INT32_MAX)[0];
    parts.block_columns = block.integers(1, INT32_MAX)[1];
  }
}

/// llama.cpp keeps the factor of an NVFP4 or FP8 matrix beside it, and so maybe in another part.
void add_gguf_factor(const Container& container, const PartNames& names, MatrixParts& parts) {
  const bool usual = parts.codes.type == "NVFP4" || parts.codes.dtype == DType::kE4M3;
  if (!parts.scales && usual && !container.unread.empty()) {
    parts.scales = container.get(names.own + "scale");
  }
  if (parts.scales) parts.scale = factor_of(std::exchange(parts.scales, {}));
}

/// NVFP4's, of which compressed-tensors stores the inverse. False if there is none.
bool add_fp4_factor(const Container& container, const PartNames& names, MatrixParts& parts) {
  if (const auto inverse = container.find(own_or_shared(container, names, "weight_global_scale"))) {
    parts.scale = 1 / factor_of(inverse);
  } else if (const auto scale = container.find(own_or_shared(container, names, "weight_scale_2"))) {
    parts.scale = factor_of(scale);
  } else {
    return false;
  }
  return true;
}

MatrixParts find_usual_parts(const Container& container, const PartNames& names) {
  MatrixParts parts{.shapes_only = container.shapes_only};
  parts.codes = container.get(names.codes.empty() ? codes_name(container, names.own) : names.codes);
  if (is_float(parts.codes.dtype)) {
    expect_no_factor(container, names, parts.codes);
    return parts;
  }
  for (const char* leaf : {"scales", "weight_scale", "weight_scale_inv", "scale"}) {
    if (!parts.scales) parts.scales = container.find(names.own + leaf);
  }
  parts.biases = container.find(names.own + "biases");
  // MLX calls its plane `scales`, and keeps FP8 scales as plain bytes.
  const bool from_mlx = container.has(names.own + "scales") && parts.scales.dtype != DType::kE4M3;
  if (container.kind == "gguf") {
    add_gguf_factor(container, names, parts);
  } else if (parts.codes.dtype == DType::kE4M3) {
    add_fp8_factor(container, names, parts);
  } else if (from_mlx && names.is_table && container.has(names.shared + "weight_scale")) {
    // oMLX quantizes the FP8 release's codes, and keeps their scale.
    parts.scale = factor_of(container.get(names.shared + "weight_scale"));
  } else if (!parts.biases && !add_fp4_factor(container, names, parts) && !from_mlx) {
    parts.missing_factor = fmt::format("{}: the tensor {:.200}weight_scale_2 is missing{}",
                                       container.path, names.shared, container.unread);
  }
  return parts;
}

MatrixParts find_parts(const Container& container, const PartNames& names) {
  const std::optional<MatrixParts> named = find_named_parts(container, names.own);
  MatrixParts parts = named ? *named : find_usual_parts(container, names);
  expect_known_trellis(container, names.shared, parts);
  parts.constant = [&container, prefix = names.shared](const std::string& leaf) {
    // A name with a module of its own is the whole name, since all of a model's tables share it.
    return container.get(leaf.find('.') == std::string::npos ? prefix + leaf : leaf);
  };
  return parts;
}

/// Of the names that follow `prefix` with a number and a dot: one more than the highest number.
int64_t count_shards(const Container& container, const std::string& prefix) {
  int64_t count = 0;
  for (const std::string& name : container.names(prefix)) {
    uint32_t number = 0;
    const auto result =
        std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
    if (result.ec == std::errc{} && *result.ptr == '.') {
      count = std::max(count, int64_t{number} + 1);
    }
  }
  if (count > limits::kShards) {
    bad_checkpoint("{}: the table has {} shards, more than the limit of {}", container.path, count,
                   limits::kShards);
  }
  return count;
}

/// The table's prefix if `prefix` is that of one of its shards, and else `prefix`.
std::string without_shard(const std::string& prefix) {
  if (prefix.size() < 2) return prefix;
  const size_t digits = prefix.find_last_not_of("0123456789", prefix.size() - 2) + 1;
  if (digits == prefix.size() - 1) return prefix;
  const std::string before = prefix.substr(0, digits);
  for (const std::string word : kShardWords) {
    if (('.' + before).ends_with('.' + word)) return before.substr(0, digits - word.size());
  }
  return prefix;
}

/// A table's shards in order, or the whole table as one.
struct Shards {
  std::vector<PartNames> names;
  std::string next;  // what one more shard would be called; empty for a table in one piece
};

Shards find_shards(const Container& container, const std::string& prefix) {
  for (const char* word : kShardWords) {
    const int64_t count = count_shards(container, prefix + word);
    if (count == 0) continue;
    Shards shards{.next = fmt::format("{}{}{}", prefix, word, count)};
    for (int64_t k = 0; k < count; ++k) {
      shards.names.push_back({fmt::format("{}{}{}.", prefix, word, k), prefix, true});
    }
    return shards;
  }
  return {{{prefix, without_shard(prefix), true}}};
}

bool same_format(const RowFormat& a, const RowFormat& b) {
  return a.encoding == b.encoding && a.group == b.group && a.bits == b.bits &&
         a.scale_type == b.scale_type && a.scale == b.scale;
}

StoredMatrix join(const std::vector<StoredMatrix>& shards) {
  StoredMatrix table{.format = shards[0].format,
                     .shard_rows = shards[0].shard_rows,
                     .constants = shards[0].constants};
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

StoredMatrix read_shards(const Container& container, const Shards& shards, int32_t width) {
  std::vector<StoredMatrix> all;
  for (const PartNames& names : shards.names) {
    const RowFormat format =
        all.emplace_back(table_matrix_of(find_parts(container, names), width)).format;
    if (!same_format(format, all[0].format)) {
      bad_checkpoint("{}: {} is {} with the scale {}, but must be like the first shard: {} with {}",
                     container.path, names.own.substr(0, names.own.size() - 1), name_of(format),
                     format.scale, name_of(all[0].format), all[0].format.scale);
    }
  }
  return join(all);
}

/// The prefix that the user means by "wte" or "wte.weight".
std::string prefix_of(const std::string& name) {
  for (const std::string leaf : {"weight", "weight_packed"}) {
    if (('.' + name).ends_with('.' + leaf)) return name.substr(0, name.size() - leaf.size());
  }
  return name + '.';
}

}  // namespace

StoredMatrix read_matrix(const Container& container, const std::string& stem, int64_t rows,
                         int64_t width) {
  const MatrixParts parts = find_parts(container, {stem + '.', stem + '.'});
  if (parts.codes.shape.rank() == 2 && parts.codes.shape[0] != rows) {  // before any is decoded
    bad_checkpoint("{}: {}.weight has {} rows, but this layer needs {}", container.path, stem,
                   parts.codes.shape[0], rows);
  }
  return matrix_of(parts, static_cast<int32_t>(width));
}

StoredMatrix read_table_matrix(const Container& container, const std::string& stem, int64_t rows,
                               int32_t width) {
  const std::string prefix = stem.empty() ? stem : stem + '.';
  const Shards shards = find_shards(container, prefix);
  StoredMatrix table = read_shards(container, shards, width);
  expect_all_taken(container, prefix);
  if (table.rows < rows) {
    bad_checkpoint("{}: the table {} has {} rows, but a head's range ends at {}{}", container.path,
                   stem, table.rows, rows,
                   shards.next.empty() ? "" : fmt::format("; is {} missing?", shards.next));
  }
  return table;
}

StoredMatrix read_joined_table(const Container& container, const std::vector<std::string>& stems,
                               const std::vector<int64_t>& rows, int32_t width) {
  Shards shards;
  for (size_t i = 0; i < stems.size(); ++i) {
    const std::string prefix = stems[i] + '.';
    const StoredTensor codes = container.get(codes_name(container, prefix));
    if (codes.shape.rank() != 2 || codes.shape[0] != rows[i]) {
      bad_checkpoint("{} has the shape {}, but the config gives it {} rows", codes.where(),
                     codes.shape.text(), rows[i]);
    }
    shards.names.push_back({prefix, prefix, true});
  }
  StoredMatrix table = read_shards(container, shards, width);
  for (const PartNames& names : shards.names) expect_all_taken(container, names.own);
  return table;
}

bool has_table_matrix(const Container& container, const std::string& stem) {
  const std::string prefix = stem + '.';
  return !find_shards(container, prefix).next.empty() ||
         container.has(codes_name(container, prefix)) || find_named_parts(container, prefix);
}

Names only_matrices(const Container& container) {
  Names names = container.names("");
  if (!container.unread.empty()) return {};
  if (names.size() <= 1) return names;
  const auto is_of_a_table = [](const std::string& module) {
    return module.find("gram") != module.npos &&
           (module.ends_with("embedding.") || module.ends_with("embed."));
  };
  Names modules;
  for (const std::string& name : names) {
    const std::string module = without_shard(name.substr(0, name.rfind('.') + 1));
    if (!modules.empty() && module == modules.back()) continue;
    if (!modules.empty() && !(is_of_a_table(module) && is_of_a_table(modules.back()))) return {};
    modules.push_back(module);
  }
  for (std::string& module : modules) module += "weight";
  return modules;
}

StoredMatrix read_named_matrix(const Container& container, const std::string& name) {
  const std::string prefix = prefix_of(name);
  Shards shards = find_shards(container, prefix);
  const bool is_bare_tensor = prefix == name + '.' && container.has(name);
  if (is_bare_tensor || !std::ranges::any_of(shards.names, [&](const PartNames& names) {
        return container.has(codes_name(container, names.own)) ||
               find_named_parts(container, names.own);
      })) {
    if (!container.has(name)) refuse_tensor_name(container, name);
    shards = {{{prefix, prefix, true, name}}};
  }
  const PartNames& first = shards.names[0];
  const int32_t width = stored_width(container, first.own, find_parts(container, first));
  StoredMatrix matrix = read_shards(container, shards, width);
  if (matrix.format.encoding == Encoding::kExl3 && first.shared != prefix) {
    bad_checkpoint(
        "{}: {:.200} is one shard of a trellis, whose biases go by the rows of the whole table; "
        "name {:.200}, and give a range of rows",
        container.path, name, first.shared.substr(0, first.shared.size() - 1));
  }

  // A module's bias and its submodules are no part of its matrix.
  const auto expect_members_taken = [&](const std::string& module) {
    expect_all_taken(container, module, [&](const std::string& other) {
      return other == module + "bias" || other.find('.', module.size()) != std::string::npos;
    });
  };
  expect_members_taken(prefix);
  for (const PartNames& names : shards.names) expect_members_taken(names.own);
  if (!first.codes.empty()) expect_all_taken(container, name + "_scale");
  return matrix;
}

}  // namespace engram
