// Tencent's Hy4-flash in safetensors. Its hash is DeepSeek's with stored sizes and a stored token
// map. A key that the config lacks has the default of vLLM's config.
#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/families/deepseek.hpp"
#include "checkpoint/families/side_tables.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"

namespace engram {
namespace {

constexpr const char* kSizes = "engram_layer_head_vocab_sizes";

constexpr Setting kSettings[] = {{"engram_enable"},
                                 {"engram_layer_ids"},
                                 {"engram_max_ngram_size"},
                                 {"engram_n_head_per_ngram"},
                                 {"engram_n_embed_per_ngram"},
                                 {"engram_pad_id"},
                                 {"engram_seed"},
                                 {"engram_fp8_embedding"},  // the table's tensors tell
                                 {kSizes}};

bool recognises(const Container& container) {
  return container.config["model_type"].text_or("").starts_with("hy_v4_flash");
}

std::vector<int64_t> layers(const Container& container) {
  const Json ids = layer_setting(container, "engram_layer_ids");
  return ids ? layer_list(ids, 1) : std::vector<int64_t>{};
}

std::string prefix(const Container& container, int32_t layer) {
  return find_prefix(container, layer, "engram_layer");
}

/// Only what concerns the hash and the table.
LayerShape shape_of(const Container& container) {
  const Json width = layer_setting(container, "engram_n_embed_per_ngram");
  const int32_t heads = size_of(layer_setting(container, "engram_n_head_per_ngram"), 8);
  const LayerShape shape{.streams = 1,
                         .width = 1,
                         .order = size_of(layer_setting(container, "engram_max_ngram_size"), 3),
                         .heads_per_order = heads,
                         .row_width = size_of(width, 768) / heads};
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  return shape;
}

/// Only the sizes and the offsets.
HashDescription heads_of(const Container& container, int32_t layer) {
  const LayerShape shape = shape_of(container);
  const Json orders = text_config(container)[kSizes][std::to_string(layer + 1)];
  HashDescription hash;
  for (const Json& order : orders.items()) {
    const std::vector<int64_t> sizes = order.integers(1, limits::kHeadSize);
    if (std::ssize(sizes) != shape.heads_per_order) break;
    hash.sizes.insert(hash.sizes.end(), sizes.begin(), sizes.end());
  }
  if (hash.heads() != shape.heads() || orders.size() + 1 != static_cast<size_t>(shape.order)) {
    bad_checkpoint("{} must be {} lists of {} sizes", orders.where(), shape.order - 1,
                   shape.heads_per_order);
  }
  hash.offsets = packed_head_offsets(hash.sizes);
  return hash;
}

HashDescription hash(const Container& container, int32_t layer) {
  HashDescription hash = heads_of(container, layer);
  hash.vocab_size = text_config(container)["vocab_size"].integer(1, limits::kCompressedIds);
  hash.mask_cuts_own_history = true;
  const int64_t pad = layer_setting(container, "engram_pad_id").integer_or(120002, 0, INT32_MAX);
  const StoredTensor map = container.get(prefix(container, layer) + "lookup_table");
  const int64_t tokens = map.shape.elements();
  if (tokens <= pad || tokens > hash.vocab_size) {
    bad_checkpoint("{} has {} tokens, but the config has a vocabulary of {} and the pad token {}",
                   map.where(), tokens, hash.vocab_size, pad);
  }
  hash.token_map = read_token_map(map, tokens);
  const int64_t largest = std::ranges::max(hash.token_map);
  if (largest >= tokens) {
    bad_checkpoint("{} has the id {}, but only {} tokens", map.where(), largest, tokens);
  }
  hash.fill = hash.token_map[pad];
  hash.token_map.resize(hash.vocab_size, static_cast<int32_t>(hash.fill));
  const int64_t seed = layer_setting(container, "engram_seed").integer_or(0, 0, INT32_MAX);
  hash.multipliers = deepseek_multipliers(seed, layer + 1, largest + 1, shape_of(container).order);
  return hash;
}

TableShape table_shape(const Container& container, int32_t layer) {
  const int64_t rows = rows_needed(heads_of(container, layer));
  return {shape_of(container).row_width, rows, rows, kSizes};
}

TableDescription table(const Container& container, int32_t layer, const TableShape& shape) {
  const std::string stem = prefix(container, layer) + "multi_head_embedding.embedding";
  StoredMatrix matrix = read_layer_table(container, stem, shape);
  return {"hy_v4_flash", layer, dtype_of(matrix, stated_dtype(container)), std::move(matrix)};
}

}  // namespace

const Family kHy4 = {
    .recognises = recognises,
    .layers = layers,
    .prefix = prefix,
    .hash = hash,
    .table_shape = table_shape,
    .table = table,
    .without_layer =
        "Hy4-flash's norms of the rows and of the value are not supported in a layer; its hash and "
        "its tables open as a Hasher and a Table",
    .settings = kSettings};

}  // namespace engram
