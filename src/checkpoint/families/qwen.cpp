// Qwen3.8-Flash-Next in safetensors, as transformers and MLX write it. A key that the config lacks
// has the default of transformers' Qwen4ExpTextConfig.
#include "checkpoint/families/qwen.hpp"

#include <algorithm>

#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"
#include "core/error.hpp"

namespace engram {
namespace {

constexpr uint64_t kGoldenGamma = 0x9E3779B97F4A7C15;

uint64_t splitmix64(uint64_t x) {
  x += kGoldenGamma;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

Json text_config(const Container& container) {
  return container.config["text_config"].or_else(container.config);
}

bool recognises(const Container& container) {
  const std::string type = container.config["model_type"].text_or("");
  return type == "qwen4_exp" || type == "qwen4_exp_text";
}

std::vector<int64_t> layers(const Container& container) {
  const Json ids = text_config(container)["ple_layer_ids"];
  if (!ids) return {};
  std::vector<int64_t> all = ids.integers(1, limits::kLayers);
  for (int64_t& layer : all) --layer;
  std::sort(all.begin(), all.end());
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

std::string prefix(const Container& container, int32_t layer) {
  for (const char* model :
       {"model.language_model.", "model.", "language_model.model.", "language_model.", ""}) {
    std::string candidate = fmt::format("{}layers.{}.ple.", model, layer);
    if (!container.names(candidate).empty()) return candidate;
  }
  bad_checkpoint(
      "{}: the config puts an Engram layer in layer {}, but no tensor is named "
      "model.layers.{}.ple.* or model.language_model.layers.{}.ple.*",
      container.path, layer, layer, layer);
}

LayerShape shape_of(const Json& config) {
  const auto size = [&](const char* key, int32_t fallback) {
    return static_cast<int32_t>(config[key].integer_or(fallback, 1, 1 << 20));
  };
  LayerShape shape{.streams = size("hc_count", 4),
                   .width = size("hidden_size", 2048),
                   .order = size("ngram_size", 3),
                   .heads_per_order = size("heads_per_ngram", 8),
                   .row_width = 1,
                   .conv_kernel = size("ple_conv_kernel_size", 4)};
  shape.dilation = shape.order;
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  const int32_t embed_width = size("ple_embed_dim", shape.width);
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

LayerDescription describe(const Container& container, int32_t layer) {
  const Json config = text_config(container);
  const std::string stem = prefix(container, layer);
  LayerDescription d{.family = kQwenFamily, .layer = layer, .shape = shape_of(config)};
  const LayerShape& shape = d.shape;
  const Json epsilon = config["rms_norm_eps"];
  d.epsilon = d.conv_epsilon = static_cast<float>(epsilon ? epsilon.number() : kQwenEpsilon);
  d.hash = hash_of(container, stem + "ple_embedding.", layer, shape);
  d.table = read_table(container, stem + "ple_embedding.ngram_embedding", rows_needed(d.hash),
                       shape.row_width);
  const auto embed_width = static_cast<int32_t>(shape.embed_width());
  d.projection = {read_matrix(container, stem + "key_proj", shape.channels(), embed_width),
                  read_matrix(container, stem + "value_proj", shape.width, embed_width)};

  const StoredTensor conv = container.get(stem + "conv1d.weight");
  expect_shape(conv, {shape.channels(), 1, shape.conv_kernel});
  d.conv = read_floats(conv, shape.channels() * shape.conv_kernel);
  d.dtype = dtype_of(d.projection[0], conv.dtype);
  d.key_norm = read_floats(container.get(stem + "norm_key.weight"), shape.channels());
  d.query_norm = read_floats(container.get(stem + "norm_query.weight"), shape.channels());
  d.conv_norm = read_floats(container.get(stem + "norm_conv.weight"), shape.channels());
  for (auto* norm : {&d.key_norm, &d.query_norm, &d.conv_norm}) {
    for (float& weight : *norm) weight += 1;
  }
  return d;
}

}  // namespace

std::vector<int64_t> qwen_multipliers(int64_t seed, int64_t position, int64_t vocab_size,
                                      int32_t order) {
  std::vector<int64_t> multipliers;
  uint64_t state = static_cast<uint64_t>(seed) + 10007 * static_cast<uint64_t>(position);
  for (int32_t i = 0; i < order; ++i) {
    state += kGoldenGamma;
    multipliers.push_back(
        static_cast<int64_t>(2 * (splitmix64(state) % multiplier_bound(vocab_size)) + 1));
  }
  return multipliers;
}

const Family kQwen = {recognises, layers, prefix, describe};

}  // namespace engram
