// DeepSeek V4.1-Flash in safetensors. The hash constants are not stored, but derived.
#include "checkpoint/families/deepseek.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/families/side_tables.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/numpy_random.hpp"
#include "checkpoint/small_weights.hpp"

namespace engram {
namespace {

constexpr const char* kSizeSettings = "engram_vocab_size and engram_layer_ids";

constexpr Setting kSettings[] = {
    {"engram_layer_ids"},
    {"engram_max_ngram_size"},
    {"engram_n_heads"},
    {"engram_head_dim"},
    {"engram_vocab_size"},
    {"engram_compressed_vocab_size"},
    {"engram_num_embeddings"},
    {"engram_pad_token_id"},
    {"engram_pad_id"},
    {"engram_rotation_config", kMixerPart, "the model's hidden states are rotated"}};

bool recognises(const Container& container) {
  return container.config["model_type"].text_or("").starts_with("deepseek_v41");
}

/// In the config's order, which is the order in which the layers draw their primes.
std::vector<int64_t> layers(const Container& container) {
  const Json ids = layer_setting(container, "engram_layer_ids");
  return ids ? layer_list(ids, 0) : std::vector<int64_t>{};
}

std::string prefix(const Container& container, int32_t layer) {
  return find_prefix(container, layer, "engram");
}

int64_t compressed_size(const Container& container) {
  return layer_setting(container, "engram_compressed_vocab_size")
      .integer(1, limits::kCompressedIds);
}

LayerShape shape_of(const Container& container) {
  const Json config = text_config(container);
  const LayerShape shape{.streams = size_of(config["hc_mult"]),
                         .width = size_of(config["hidden_size"]),
                         .order = size_of(layer_setting(container, "engram_max_ngram_size")),
                         .heads_per_order = size_of(layer_setting(container, "engram_n_heads")),
                         .row_width = size_of(layer_setting(container, "engram_head_dim"))};
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  return shape;
}

/// Only the sizes and the offsets.
HashDescription heads_of(const Container& container, int32_t layer) {
  const auto all = layers(container);
  const int64_t position = std::ranges::find(all, layer) - all.begin();
  const int64_t base = layer_setting(container, "engram_vocab_size").integer(1, limits::kHeadSize);
  HashDescription hash{.sizes = prime_head_sizes(base, position, shape_of(container).heads())};
  hash.offsets = packed_head_offsets(hash.sizes);
  if (const Json stated = layer_setting(container, "engram_num_embeddings")) {
    const std::vector<int64_t> rows = stated.integers(0, INT64_MAX);
    if (rows.size() != all.size()) {
      bad_checkpoint("{} has {} entries, but engram_layer_ids has {}", stated.where(), rows.size(),
                     all.size());
    }
    if (rows[position] != rows_needed(hash)) {
      bad_checkpoint("{} gives layer {} a table of {} rows, but {} give it {}", stated.where(),
                     layer, rows[position], kSizeSettings, rows_needed(hash));
    }
  }
  return hash;
}

HashDescription hash(const Container& container, int32_t layer) {
  HashDescription hash = heads_of(container, layer);
  hash.vocab_size = text_config(container)["vocab_size"].integer(1, INT32_MAX);
  hash.mask_cuts_own_history = true;
  hash.fill = either(layer_setting(container, "engram_pad_token_id"),
                     layer_setting(container, "engram_pad_id"))
                  .integer_or(2, 0, hash.vocab_size - 1);
  hash.multipliers =
      deepseek_multipliers(0, layer, compressed_size(container), shape_of(container).order);
  return hash;
}

TableShape table_shape(const Container& container, int32_t layer) {
  const int64_t rows = rows_needed(heads_of(container, layer));
  return {shape_of(container).row_width, rows, rows, kSizeSettings};
}

TableDescription table(const Container& container, int32_t layer, const TableShape& shape) {
  const std::string stem = prefix(container, layer);
  StoredMatrix matrix = read_layer_table(container, stem + "embed", shape);
  return {kDeepSeekFamily, layer, dtype_of(matrix, likely_dtype(container, stem + "k_weight")),
          std::move(matrix)};
}

void mixer(const Container& container, LayerDescription& d) {
  const Json config = text_config(container);
  const std::string stem = prefix(container, d.layer);
  d.family = kDeepSeekFamily;
  const LayerShape& shape = d.mixer.shape = shape_of(container);
  d.mixer.epsilon =
      epsilon_of(either(config["rms_norm_eps"], config["norm_eps"]), kDeepSeekEpsilon);
  d.mixer.projection = {
      read_matrix(container, stem + "wkv", shape.projected_width(), shape.embed_width())};
  const StoredTensor key_norm = container.get(stem + "k_weight");
  d.mixer.key_norm = read_norm(key_norm, shape);
  d.mixer.query_norm = read_norm(container.get(stem + "q_weight"), shape);
  d.dtype = dtype_of(d.mixer.projection[0], key_norm.dtype);
  expect_all_taken(container, stem,
                   [&](const auto& name) { return name.starts_with(stem + "embed."); });
}

}  // namespace

std::vector<int64_t> deepseek_multipliers(int64_t seed, int32_t layer, int64_t compressed_size,
                                          int32_t order) {
  const auto own_seed = static_cast<uint32_t>(seed + int64_t{10007} * layer);
  std::vector<int64_t> multipliers;
  for (const uint64_t r : numpy_integers(own_seed, multiplier_bound(compressed_size), order)) {
    multipliers.push_back(static_cast<int64_t>(2 * r + 1));
  }
  return multipliers;
}

const Family kDeepSeek = {.recognises = recognises,
                          .layers = layers,
                          .prefix = prefix,
                          .hash = hash,
                          .compressed_size = compressed_size,
                          .table_shape = table_shape,
                          .table = table,
                          .mixer = mixer,
                          .settings = kSettings};

}  // namespace engram
