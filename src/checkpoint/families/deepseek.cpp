// DeepSeek V4.1-Flash in safetensors. The hash constants are not stored, but derived.
#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/families/family.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/numpy_random.hpp"

namespace engram {
namespace {

bool recognises(const Container& container) {
  return container.config["model_type"].text_or("").starts_with("deepseek_v41");
}

/// In the config's order, which is the order in which the layers draw their primes.
std::vector<int64_t> layers(const Container& container) {
  const Json ids = text_config(container)["engram_layer_ids"];
  return ids ? layer_list(ids, 0) : std::vector<int64_t>{};
}

std::string prefix(const Container& container, int32_t layer) {
  return find_prefix(container, layer, "engram");
}

int64_t compressed_size(const Container& container) {
  return text_config(container)["engram_compressed_vocab_size"].integer(1, limits::kCompressedIds);
}

HashDescription hash_of(const Container& container, int32_t layer, const LayerShape& shape) {
  const Json config = text_config(container);
  HashDescription hash{.vocab_size = config["vocab_size"].integer(1, INT32_MAX),
                       .mask_cuts_own_history = true};
  hash.fill = config["engram_pad_token_id"]
                  .or_else(config["engram_pad_id"])
                  .integer_or(2, 0, hash.vocab_size - 1);
  const uint64_t bound = multiplier_bound(compressed_size(container));
  for (const uint64_t r : numpy_integers(10007 * layer, bound, shape.order)) {
    hash.multipliers.push_back(static_cast<int64_t>(2 * r + 1));
  }
  const auto all = layers(container);
  hash.sizes =
      prime_head_sizes(config["engram_vocab_size"].integer(1, limits::kHeadSize),
                       std::find(all.begin(), all.end(), layer) - all.begin(), shape.heads());
  hash.offsets = packed_head_offsets(hash.sizes);
  return hash;
}

LayerDescription describe(const Container& container, int32_t layer) {
  const Json config = text_config(container);
  const std::string stem = prefix(container, layer);
  LayerDescription d{.family = "deepseek_v41", .layer = layer};
  d.mixer.shape = {.streams = size_of(config["hc_mult"]),
                   .width = size_of(config["hidden_size"]),
                   .order = size_of(config["engram_max_ngram_size"]),
                   .heads_per_order = size_of(config["engram_n_heads"]),
                   .row_width = size_of(config["engram_head_dim"])};
  const LayerShape& shape = d.mixer.shape;
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  d.mixer.epsilon = epsilon_of(config["rms_norm_eps"].or_else(config["norm_eps"]), 1e-20F);
  d.hash = hash_of(container, layer, shape);
  d.table = read_table(container, stem + "embed", rows_needed(d.hash), shape.row_width);
  d.mixer.projection = {
      read_matrix(container, stem + "wkv", shape.projected_width(), shape.embed_width())};
  const StoredTensor key_norm = container.get(stem + "k_weight");
  d.mixer.key_norm = read_floats(key_norm, shape.channels());
  d.mixer.query_norm = read_floats(container.get(stem + "q_weight"), shape.channels());
  d.dtype = dtype_of(d.mixer.projection[0], key_norm.dtype);
  return d;
}

}  // namespace

const Family kDeepSeek = {recognises, layers, prefix, describe, compressed_size};

}  // namespace engram
