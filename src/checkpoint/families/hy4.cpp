// Tencent's Hy4-flash in safetensors. Its hash is DeepSeek's with stored sizes and a stored token
// map. exllamav3 stacks the weights of the streams and of the heads, under names of its own.
// A key that the config lacks has the default of vLLM's config.
#include "checkpoint/families/hy4.hpp"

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

constexpr const char* kTable = "multi_head_embedding.embedding";  // under the layer's prefix
constexpr const char* kTokenMap = "lookup_table";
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
  return container.config["model_type"].text_or("").starts_with(kHy4Family);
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

/// Only a model that sees has tokens for images and videos.
std::vector<int64_t> skipped_ids(const Json& config, int64_t pad, int64_t vocab_size) {
  if (!config["vision_config"] && !config["model_type"].text().ends_with("_vl")) return {pad};
  std::vector<int64_t> ids{pad, config["image_token_id"].integer_or(kHy4ImageId, 0, INT32_MAX),
                           config["video_token_id"].integer_or(kHy4VideoId, 0, INT32_MAX)};
  std::erase_if(ids, [&](int64_t id) { return id >= vocab_size; });
  return ids;
}

HashDescription hash(const Container& container, int32_t layer) {
  HashDescription hash = heads_of(container, layer);
  hash.vocab_size = text_config(container)["vocab_size"].integer(1, limits::kCompressedIds);
  hash.mask_cuts_own_history = true;
  const int64_t pad = layer_setting(container, "engram_pad_id").integer_or(kHy4PadId, 0, INT32_MAX);
  const StoredTensor map = container.get(prefix(container, layer) + kTokenMap);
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
  hash.skipped_ids = skipped_ids(container.config, pad, hash.vocab_size);
  const int64_t seed = layer_setting(container, "engram_seed").integer_or(0, 0, INT32_MAX);
  hash.multipliers = deepseek_multipliers(seed, layer + 1, largest + 1, shape_of(container).order);
  if (const auto stored = exl3_hash_tensors(container, prefix(container, layer) + kTable)) {
    const LayerShape shape = shape_of(container);
    hash.multipliers = read_multipliers(stored->multipliers, shape);
    hash.sizes = read_head_values(stored->sizes, shape);
    hash.offsets = read_head_values(stored->offsets, shape);
  }
  return hash;
}

TableShape table_shape(const Container& container, int32_t layer) {
  const int64_t rows = rows_needed(heads_of(container, layer));
  return {shape_of(container).row_width, rows, rows, kSizes};
}

TableDescription table(const Container& container, int32_t layer, const TableShape& shape) {
  const std::string stem = prefix(container, layer) + kTable;
  StoredMatrix matrix = read_layer_table(container, stem, shape);
  return {kHy4Family, layer, dtype_of(matrix, stated_dtype(container)), std::move(matrix)};
}

/// The vectors `stem`.I`leaf` for I below `count`, end to end.
std::vector<float> read_each(const Container& container, const std::string& stem, const char* leaf,
                             int32_t count, int32_t width) {
  std::vector<float> all;
  for (int32_t i = 0; i < count; ++i) {
    const auto one =
        read_float_rows(container.get(fmt::format("{}.{}{}", stem, i, leaf)), 1, width);
    all.insert(all.end(), one.begin(), one.end());
  }
  return all;
}

void mixer(const Container& container, LayerDescription& d) {
  const Json config = text_config(container);
  const std::string stem = prefix(container, d.layer);
  MixerDescription& m = d.mixer;
  m.shape = shape_of(container);
  const int32_t streams = m.shape.streams = size_of(config["hc_mult"], 4);
  const int32_t width = m.shape.width = size_of(config["hidden_size"]);
  validate(m.shape, ENGRAM_ERROR_CHECKPOINT);
  m.epsilon = kHy4Epsilon;
  const auto add_projection = [&](const std::string& name, int32_t outputs) {
    m.projection.push_back(
        read_matrix(container, stem + name, int64_t{outputs} * width, m.shape.embed_width()));
    const auto bias = read_float_rows(container.get(stem + name + ".bias"), outputs, width);
    m.bias.insert(m.bias.end(), bias.begin(), bias.end());
  };
  if (container.has(stem + "key_proj.weight")) {
    add_projection("key_proj", streams);
  } else {
    for (int32_t c = 0; c < streams; ++c) add_projection(fmt::format("key_projs.{}", c), 1);
  }
  add_projection("value_proj", 1);
  const auto read = [&](const char* stacked, const char* each, const char* leaf, int32_t count,
                        int32_t size) {
    const StoredTensor all = container.find(stem + stacked + leaf);
    return all ? read_float_rows(all, count, size)
               : read_each(container, stem + each, leaf, count, size);
  };
  m.key_norm = read("norm_key", "norm_key", ".weight", streams, width);
  m.query_norm = read("norm_query", "norm_query", ".weight", streams, width);
  m.row_norm =
      read("head_norm", "lookup_per_head_norms", ".weight", m.shape.heads(), m.shape.row_width);
  m.stream_offsets = read("branch_scales", "unified_per_hc_scales", "", streams, width);
  const StoredTensor value_norm = container.get(stem + "unified_pre_gamma");
  m.value_norm = read_float_rows(value_norm, 1, width);
  d.family = kHy4Family;
  d.dtype = dtype_of(m.projection[0], value_norm.dtype);
  expect_all_taken(container, stem, [&](const auto& name) {
    return name == stem + kTokenMap || name.starts_with(stem + kTable + '.');
  });
}

}  // namespace

const Family kHy4 = {.recognises = recognises,
                     .layers = layers,
                     .prefix = prefix,
                     .hash = hash,
                     .table_shape = table_shape,
                     .table = table,
                     .mixer = mixer,
                     .settings = kSettings};

}  // namespace engram
