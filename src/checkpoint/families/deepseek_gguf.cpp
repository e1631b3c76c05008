// DeepSeek V4.1-Flash in GGUF. Its three dialects all store the hash constants and the token map,
// with each list flat, layer after layer. hy4_gguf.cpp builds on the first of them.
#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/families/deepseek.hpp"
#include "checkpoint/families/side_tables.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/small_weights.hpp"

namespace engram {
namespace {

constexpr const char* kKeyPrefix = "deepseek41.";
constexpr const char* kJoinedTable = "per_layer_token_embd";

// ds4 keeps the release's bytes as rows of int8: the e4m3 codes, and then their E8M0 scales.
constexpr const char* kDs4Encoding = "e4m3_e8m0_32_row264";
constexpr int32_t kDs4Codes = 256;
constexpr int32_t kDs4Scales = 8;

/// The names of keys, less the architecture's, and of tensors, less "blk.L.engram_". Null where the
/// dialect has none.
struct Dialect {
  const char* layers = "engram.layer_ids";
  const char* order = nullptr;
  const char* heads_per_order = nullptr;
  const char* row_width = nullptr;
  const char* multipliers = "engram.multipliers";
  const char* sizes = "engram.primes";
  const char* offsets = nullptr;
  const char* width = "embedding_length";
  const char* streams = "hyper_connection.count";
  const char* epsilon = "attention.layer_norm_rms_epsilon";
  const char* projection = "kv";
  const char* key_norm = nullptr;  // without it, query_norm is the product of the two
  const char* query_norm = nullptr;
};

/// One table for all layers, through which the offsets run on. The pad is a raw id.
constexpr Dialect kLlamaCpp = {.layers = "ple.layers",
                               .order = "ple.ngram_size",
                               .heads_per_order = "ple.heads_per_ngram",
                               .row_width = "embedding_length_per_layer_input",
                               .multipliers = "ple.layer_multipliers",
                               .sizes = "ple.head_vocab_sizes",
                               .offsets = "ple.head_offsets",
                               .query_norm = "gate"};

/// Of ik_llama.cpp and other forks.
constexpr Dialect kTableForEachLayer = {.order = "engram.max_ngram_size",
                                        .heads_per_order = "engram.head_count",
                                        .row_width = "engram.key_length",
                                        .offsets = "engram.offsets",
                                        .projection = "wkv",
                                        .key_norm = "k",
                                        .query_norm = "q"};

constexpr Dialect kDs4 = {.width = "hidden_size",
                          .streams = "hc_mult",
                          .epsilon = "rms_norm_eps",
                          .key_norm = "k_norm",
                          .query_norm = "q_norm"};

constexpr Setting kSettings[] = {
    {"ple.layers"},
    {"ple.ngram_size"},
    {"ple.heads_per_ngram"},
    {"ple.layer_multipliers"},
    {"ple.head_vocab_sizes"},
    {"ple.head_offsets"},
    {"engram.layer_ids"},
    {"engram.max_ngram_size"},
    {"engram.head_count"},
    {"engram.key_length"},
    {"engram.multipliers"},
    {"engram.primes"},
    {"engram.offsets"},
    {"engram.token_map"},
    {"engram.pad_token_id"},
    {"engram.pad_id"},
    {"engram.encoding"},
    // What the stored constants were derived from, or add up to.
    {"engram.vocab_size"},
    {"engram.compressed_vocab_size"},
    {"engram.rows"},
    {"engram.file", kTablePart, "the tables are in a file of their own"}};

Json key(const Container& container, const std::string& name) {
  return container.config[container.config["general.architecture"].text() + '.' + name];
}

const Dialect& dialect_of(const Container& container) {
  if (key(container, kLlamaCpp.layers)) return kLlamaCpp;
  const bool ds4 = key(container, "engram.encoding") && !key(container, "engram.offsets");
  return ds4 ? kDs4 : kTableForEachLayer;
}

bool recognises(const Container& container) {
  return container.kind == "gguf" &&
         container.config["general.architecture"].text_or("") == "deepseek41";
}

std::vector<int64_t> layers(const Container& container) {
  for (const std::string& name : container.names("engram_multipliers")) {
    bad_checkpoint(
        "{}: the hash constants are tensors, such as {:.200}, as in ISTA's files for Strata, which "
        "are not supported; take the same model in llama.cpp's layout",
        container.path, name);
  }
  const Json ids = key(container, dialect_of(container).layers);
  if (!ids) return {};
  std::vector<int64_t> all = layer_list(ids, 0);
  if (all.size() != ids.size()) bad_checkpoint("{} names a layer twice", ids.where());
  return all;
}

LayerShape shape_of(const Container& container) {
  const Dialect& names = dialect_of(container);
  const auto size = [&](const char* name) { return size_of(key(container, name)); };
  LayerShape shape{.streams = size(names.streams), .width = size(names.width)};
  if (&names == &kDs4) {
    const auto count_each = [&](const char* name) {
      const size_t count = key(container, name).integers(0, INT64_MAX).size();
      return static_cast<int32_t>(count / layers(container).size());
    };
    shape.order = count_each(names.multipliers);
    shape.heads_per_order = count_each(names.sizes) / std::max(shape.order - 1, 1);
    shape.row_width = kDs4Codes;
  } else {
    shape.order = size(names.order);
    shape.heads_per_order = size(names.heads_per_order);
    shape.row_width = size(names.row_width);
  }
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  return shape;
}

/// One layer's `count` entries of a list.
std::vector<int64_t> own_entries(const Container& container, int32_t layer, const char* name,
                                 int64_t count, int64_t low, int64_t high) {
  const Json list = key(container, name);
  const std::vector<int64_t> values = list.integers(low, high);
  const std::vector<int64_t> all = layers(container);
  if (std::ssize(values) != count * std::ssize(all)) {
    bad_checkpoint("{} has {} entries, but must have {} for each of {} layers", list.where(),
                   values.size(), count, all.size());
  }
  const auto first = values.begin() + count * (std::ranges::find(all, layer) - all.begin());
  return {first, first + count};
}

/// A layer has only its own rows of a joined table, so that its row ids and its overlays are the
/// same in every container.
struct Heads {
  HashDescription hash;  // only the sizes and the offsets
  int64_t first_row = 0;
};

Heads heads_of(const Container& container, int32_t layer) {
  const Dialect& names = dialect_of(container);
  const int32_t count = shape_of(container).heads();
  Heads heads;
  HashDescription& hash = heads.hash;
  hash.sizes = own_entries(container, layer, names.sizes, count, 1, limits::kElements);
  hash.offsets = names.offsets != nullptr
                     ? own_entries(container, layer, names.offsets, count, 0, limits::kElements)
                     : packed_head_offsets(hash.sizes);
  if (&names == &kLlamaCpp) heads.first_row = std::ranges::min(hash.offsets);
  for (int64_t& offset : hash.offsets) offset -= heads.first_row;
  return heads;
}

HashDescription hash(const Container& container, int32_t layer) {
  const Dialect& names = dialect_of(container);
  HashDescription hash = heads_of(container, layer).hash;
  hash.multipliers =
      own_entries(container, layer, names.multipliers, shape_of(container).order, 0, INT64_MAX);
  const std::vector<int64_t> map = key(container, "engram.token_map").integers(0, INT32_MAX);
  hash.token_map.assign(map.begin(), map.end());
  hash.vocab_size = std::ssize(map);
  hash.mask_cuts_own_history = true;
  hash.fill = &names == &kLlamaCpp
                  ? map[key(container, "engram.pad_token_id").integer(0, hash.vocab_size - 1)]
                  : key(container, "engram.pad_id").integer(0, INT32_MAX);
  return hash;
}

TableShape table_shape(const Container& container, int32_t layer) {
  const int64_t rows = rows_needed(heads_of(container, layer).hash);
  return {shape_of(container).row_width, rows, rows, "the sizes of this layer's heads"};
}

std::string stem_of(int32_t layer) { return fmt::format("blk.{}.engram_", layer); }

StoredMatrix own_rows_of_joined(const Container& container, int32_t layer,
                                const TableShape& shape) {
  const int64_t first = heads_of(container, layer).first_row;
  StoredMatrix table =
      read_layer_table(container, kJoinedTable, {shape.width, first + shape.least_rows});
  if (table.shards.size() != 1) {
    bad_checkpoint("{}: {} has {} shards, but must be one tensor", container.path, kJoinedTable,
                   table.shards.size());
  }
  Address& rows = table.shards[0][kCodes].data;  // GGUF's types have no other plane
  rows = rows + first * table.stride(kCodes);
  table.rows = table.shard_rows = shape.least_rows;
  return table;
}

StoredMatrix ds4_rows(const Container& container, const std::string& stem,
                      const TableShape& shape) {
  // A fork has the rows in pieces, which are then named rather than the tensor that is missing.
  expect_all_taken(container, stem + '.',
                   [&](const auto& name) { return name == stem + ".weight"; });
  const StoredTensor rows = container.get(stem + ".weight");
  const Shape expected{shape.least_rows, kDs4Codes + kDs4Scales};
  if (rows.dtype != DType::kI8 || rows.shape != expected || shape.width != kDs4Codes) {
    bad_checkpoint("{} is {} {} for rows of {}, but with the encoding {} it must be I8 {}",
                   rows.where(), rows.type, rows.shape.text(), shape.width, kDs4Encoding,
                   expected.text());
  }
  const auto plane = [&](DType dtype, int64_t at, int64_t count) {
    return StoredTensor{.name = rows.name,
                        .type = name_of(dtype),
                        .dtype = dtype,
                        .shape = {rows.shape[0], count},
                        .extent = {rows.extent.data + at, rows.extent.file}};
  };
  StoredMatrix table = table_matrix_of(
      {plane(DType::kE4M3, 0, kDs4Codes), plane(DType::kE8M0, kDs4Codes, kDs4Scales)}, kDs4Codes);
  table.whole_rows = true;
  return table;
}

StoredMatrix rows_of(const Container& container, int32_t layer, const TableShape& shape) {
  const Json encoding = key(container, "engram.encoding");
  if (encoding && encoding.text() != kDs4Encoding) {
    bad_checkpoint("{} is '{:.40}', but only {} is supported", encoding.where(), encoding.text(),
                   kDs4Encoding);
  }
  if (&dialect_of(container) == &kLlamaCpp) return own_rows_of_joined(container, layer, shape);
  const std::string stem = stem_of(layer);
  const std::string name = stem + (container.has(stem + "embed.weight") ? "embed" : "embd");
  return encoding ? ds4_rows(container, name, shape) : read_layer_table(container, name, shape);
}

TableDescription table(const Container& container, int32_t layer, const TableShape& shape) {
  StoredMatrix matrix = rows_of(container, layer, shape);
  const std::string projection = stem_of(layer) + dialect_of(container).projection + ".weight";
  return {kDeepSeekFamily, layer, dtype_of(matrix, container.find_readable(projection).dtype),
          std::move(matrix)};
}

void mixer(const Container& container, LayerDescription& d) {
  const Dialect& names = dialect_of(container);
  const std::string stem = stem_of(d.layer);
  d.family = kDeepSeekFamily;
  const LayerShape& shape = d.mixer.shape = shape_of(container);
  d.mixer.epsilon = epsilon_of(key(container, names.epsilon), kDeepSeekEpsilon);
  d.mixer.projection = {read_matrix(container, stem + names.projection, shape.projected_width(),
                                    shape.embed_width())};
  d.dtype = dtype_of(d.mixer.projection[0], DType::kF32);
  const auto norm = [&](const char* name) {
    return read_norm(container.get(stem + name + ".weight"), shape);
  };
  d.mixer.query_norm = norm(names.query_norm);
  // The gate depends only on the product of the two.
  d.mixer.key_norm =
      names.key_norm != nullptr ? norm(names.key_norm) : std::vector<float>(shape.channels(), 1);
  expect_all_taken(container, stem, [&](const std::string& name) {
    return name.starts_with(stem + "embd.") || name.starts_with(stem + "embed.");
  });
}

}  // namespace

const Family kDeepSeekGguf = {.recognises = recognises,
                              .layers = layers,
                              .hash = hash,
                              .table_shape = table_shape,
                              .table = table,
                              .mixer = mixer,
                              .settings = kSettings,
                              .settings_prefix = kKeyPrefix};

}  // namespace engram
