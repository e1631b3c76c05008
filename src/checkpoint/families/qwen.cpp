// Qwen3.8-Flash-Next in safetensors, as transformers and MLX write it. A key that the config lacks
// has the default of transformers' Qwen4ExpTextConfig.
#include "checkpoint/families/qwen.hpp"

#include <algorithm>
#include <numeric>

#include "base/error.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"

namespace engram {
namespace {

bool recognises(const Container& container) {
  const std::string type = container.config["model_type"].text_or("");
  return type == "qwen4_exp" || type == "qwen4_exp_text" || type == "qwen4_moe" ||
         type == "qwen4_moe_text";
}

std::vector<int64_t> layers(const Container& container) {
  const Json ids = text_config(container)["ple_layer_ids"];
  if (!ids) return {};
  std::vector<int64_t> all = layer_list(ids, 1);
  std::sort(all.begin(), all.end());
  return all;
}

std::string prefix(const Container& container, int32_t layer) {
  return find_prefix(container, layer, "ple");
}

LayerShape shape_of(const Json& config) {
  LayerShape shape{.streams = size_of(config["hc_count"], 4),
                   .width = size_of(config["hidden_size"], 2048),
                   .order = size_of(config["ngram_size"], 3),
                   .heads_per_order = size_of(config["heads_per_ngram"], 8),
                   .row_width = 1,
                   .conv_kernel = size_of(config["ple_conv_kernel_size"], 4)};
  shape.dilation = shape.order;
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  const int32_t embed_width = size_of(config["ple_embed_dim"], shape.width);
  if (embed_width % shape.heads() != 0) {
    bad_checkpoint("{} is {}, but must be a multiple of the {} heads",
                   config["ple_embed_dim"].where(), embed_width, shape.heads());
  }
  shape.row_width = embed_width / shape.heads();
  return shape;
}

HashDescription hash_of(const Container& container, const std::string& stem, int32_t layer,
                        const LayerShape& shape) {
  const Json config = text_config(container);
  const auto all = layers(container);
  const int64_t position = std::find(all.begin(), all.end(), layer) - all.begin();
  HashDescription hash;
  hash.vocab_size = config["vocab_size"].integer_or(kQwenVocabSize, 1, INT32_MAX);
  Json eos = config["eos_token_id"];
  if (eos.is_list() && eos.size() > 0) eos = eos.items()[0];
  hash.eos = hash.fill = eos.integer(0, INT32_MAX);

  const auto multipliers = container.find(stem + "layer_multipliers");
  const int64_t seed = config["seed"] ? config["seed"].integer() : kQwenSeed;
  hash.multipliers = multipliers ? read_integers(multipliers, shape.order)
                                 : qwen_multipliers(seed, position, hash.vocab_size, shape.order);
  const auto sizes = container.find(stem + "ngram_heads_vocab_sizes");
  const int64_t base = config["ngram_vocab_size_base"].integer_or(20'000'000, 1, limits::kHeadSize);
  hash.sizes =
      sizes ? read_integers(sizes, shape.heads()) : prime_head_sizes(base, position, shape.heads());
  const auto offsets = container.find(stem + "ngram_heads_offsets");
  hash.offsets = offsets ? read_integers(offsets, shape.heads()) : packed_head_offsets(hash.sizes);
  return hash;
}

/// Whether the 1 of "1 + w" is already added. mlx-lm always adds it, and alone numbers the table's
/// parts without a word. Other MLX converters differ and leave no mark, so there the weights tell:
/// the released model's have a mean of -0.11 without the 1.
bool has_whole_norms(const Container& container, const std::string& stem, const StoredTensor& conv,
                     const LayerDescription& d) {
  if (container.has(stem + "ple_embedding.ngram_embedding.0.weight")) return true;
  const bool taps_first = conv.shape.rank() == 3 && conv.shape[1] > 1;
  if (!taps_first && container.metadata["format"].text_or("") != "mlx") return false;
  double sum = 0;
  for (const auto* norm : {&d.mixer.key_norm, &d.mixer.query_norm, &d.mixer.conv_norm}) {
    sum = std::accumulate(norm->begin(), norm->end(), sum);
  }
  return sum > 0.5 * 3 * static_cast<double>(d.mixer.shape.channels());
}

LayerDescription describe(const Container& container, int32_t layer) {
  const Json config = text_config(container);
  const std::string stem = prefix(container, layer);
  LayerDescription d{.family = kQwenFamily, .layer = layer, .mixer = {shape_of(config)}};
  const LayerShape& shape = d.mixer.shape;
  d.mixer.epsilon = d.mixer.conv_epsilon = epsilon_of(config["rms_norm_eps"], kQwenEpsilon);
  d.hash = hash_of(container, stem + "ple_embedding.", layer, shape);
  d.table = read_table(container, stem + "ple_embedding.ngram_embedding", rows_needed(d.hash),
                       shape.row_width);
  const int64_t embed_width = shape.embed_width();
  d.mixer.projection = {read_matrix(container, stem + "key_proj", shape.channels(), embed_width),
                        read_matrix(container, stem + "value_proj", shape.width, embed_width)};

  const StoredTensor conv = container.get(stem + "conv1d.weight");
  d.mixer.conv = read_conv(conv, shape);
  d.dtype = dtype_of(d.mixer.projection[0], conv.dtype);
  d.mixer.key_norm = read_floats(container.get(stem + "norm_key.weight"), shape.channels());
  d.mixer.query_norm = read_floats(container.get(stem + "norm_query.weight"), shape.channels());
  d.mixer.conv_norm = read_floats(container.get(stem + "norm_conv.weight"), shape.channels());
  if (has_whole_norms(container, stem, conv, d)) return d;
  for (auto* norm : {&d.mixer.key_norm, &d.mixer.query_norm, &d.mixer.conv_norm}) {
    for (float& weight : *norm) weight += 1;
  }
  return d;
}

}  // namespace

std::vector<int64_t> qwen_multipliers(int64_t seed, int64_t position, int64_t vocab_size,
                                      int32_t order) {
  std::vector<int64_t> multipliers(order);
  SplitMix64 random{static_cast<uint64_t>(seed) + 10007 * static_cast<uint64_t>(position)};
  random();  // the model starts at the sequence's second number
  for (int64_t& multiplier : multipliers) {
    multiplier = static_cast<int64_t>(2 * (random() % multiplier_bound(vocab_size)) + 1);
  }
  return multipliers;
}

const Family kQwen = {recognises, layers, prefix, describe};

}  // namespace engram
