// Qwen3.8-Flash-Next in safetensors, as transformers and the MLX tools write it. A key that the
// config lacks has the default of transformers' Qwen4ExpTextConfig.
#include "checkpoint/families/qwen.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/families/side_tables.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/overlay_file.hpp"
#include "checkpoint/small_weights.hpp"

namespace engram {
namespace {

// Under the layer's prefix.
constexpr const char* kEmbedding = "ple_embedding.";
constexpr const char* kTable = "ple_embedding.ngram_embedding";
constexpr const char* kMultipliers = "ple_embedding.layer_multipliers";
constexpr const char* kSizes = "ple_embedding.ngram_heads_vocab_sizes";
constexpr const char* kOffsets = "ple_embedding.ngram_heads_offsets";
constexpr const char* kConv = "conv1d.weight";
constexpr const char* kMtplxConv = "conv_weight";

constexpr Setting kSettings[] = {
    {"ple_layer_ids"},
    {"ple_embed_dim"},
    {"ple_conv_kernel_size"},
    {"ngram_size"},
    {"heads_per_ngram"},
    {"ngram_vocab_size_base"},
    {"make_ngram_vocab_size_divisible_by"},
    // How the table is stored, which its tensors tell, and where SGLang is to keep it.
    {"split_ngram_parts"},
    {"ple_embedding_dtype"},
    {"ple_offload_embedding"},
    {"ple_offload_backend"},
    {"ple_offload_dir"},
    {"ngram_table"},                                                    // mlx-serve
    {"ngram_sidecar"},                                                  // MTPLX
    {"ple_storage", kTablePart, "the table is in a file of its own"}};  // mlx-vlm

bool recognises(const Container& container) {
  std::string type = container.config["model_type"].text_or("");
  if (type.ends_with("_text")) type.resize(type.size() - 5);
  return type == "qwen4_exp" || type == "qwen4_moe" || type == "qwen3_8_flash_next";
}

std::vector<int64_t> layers(const Container& container) {
  const Json ids = layer_setting(container, "ple_layer_ids");
  if (!ids) return {};
  std::vector<int64_t> all = layer_list(ids, 1);
  std::sort(all.begin(), all.end());
  return all;
}

std::string prefix(const Container& container, int32_t layer) {
  return find_prefix(container, layer, "ple");
}

LayerShape shape_of(const Container& container) {
  const Json config = text_config(container);
  LayerShape shape{.streams = size_of(config["hc_count"], 4),
                   .width = size_of(config["hidden_size"], 2048),
                   .order = size_of(layer_setting(container, "ngram_size"), 3),
                   .heads_per_order = size_of(layer_setting(container, "heads_per_ngram"), 8),
                   .row_width = 1,
                   .conv_kernel = size_of(layer_setting(container, "ple_conv_kernel_size"), 4)};
  shape.dilation = shape.order;
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  const Json stated = layer_setting(container, "ple_embed_dim");
  const int32_t embed_width = size_of(stated, shape.width);
  if (embed_width % shape.heads() != 0) {
    bad_checkpoint("{} is {}, but must be a multiple of the {} heads", stated.where(), embed_width,
                   shape.heads());
  }
  shape.row_width = embed_width / shape.heads();
  return shape;
}

int64_t position_of(const Container& container, int32_t layer) {
  const auto all = layers(container);
  return std::ranges::find(all, layer) - all.begin();
}

/// Without the multipliers, which a table does not need, unless they are in the table's file.
HashTensors head_tensors(const Container& container, const std::string& stem) {
  if (auto beside_table = exl3_hash_tensors(container, stem + kTable)) return *beside_table;
  if (container.names(stem + kEmbedding).empty()) {
    return hash_tensors_beside(container, stem, {kMultipliers, kSizes, kOffsets});
  }
  return {.sizes = container.find(stem + kSizes), .offsets = container.find(stem + kOffsets)};
}

/// Constants are derived only for a layer that stores none, which its table alone does not show.
void expect_more_than_the_table(const Container& container, const std::string& stem,
                                const char* missing) {
  if (container.names(stem).size() > container.names(stem + kEmbedding).size()) return;
  bad_checkpoint(
      "{}: it has the layer's table, but not {}{}, which the model's other files may store; give "
      "the folder of the whole model",
      container.path, stem, missing);
}

/// Only the sizes and the offsets.
HashDescription heads_of(const Container& container, const HashTensors& stored, int32_t layer) {
  const LayerShape shape = shape_of(container);
  const int64_t base = layer_setting(container, "ngram_vocab_size_base")
                           .integer_or(20'000'000, 1, limits::kHeadSize);
  const StoredTensor& sizes = stored.sizes;
  const StoredTensor& offsets = stored.offsets;
  HashDescription hash;
  hash.sizes = sizes ? read_head_values(sizes, shape)
                     : prime_head_sizes(base, position_of(container, layer), shape.heads());
  hash.offsets = offsets ? read_head_values(offsets, shape) : packed_head_offsets(hash.sizes);
  return hash;
}

/// A tensor beside the constants and the table, and unknown, might concern either.
void expect_known_embedding(const Container& container, const std::string& stem) {
  expect_all_taken(container, stem + kEmbedding, [&](const std::string& name) {
    return name == stem + kMultipliers || name == stem + kSizes || name == stem + kOffsets ||
           name.starts_with(stem + kTable + '.');
  });
}

HashDescription hash(const Container& container, int32_t layer) {
  const Json config = text_config(container);
  const std::string stem = prefix(container, layer);
  const LayerShape shape = shape_of(container);
  const HashTensors stored = head_tensors(container, stem);
  HashDescription hash = heads_of(container, stored, layer);
  hash.vocab_size = config["vocab_size"].integer_or(kQwenVocabSize, 1, INT32_MAX);
  Json eos = config["eos_token_id"];
  if (eos.is_list() && eos.size() > 0) eos = eos.items()[0];
  hash.eos = hash.fill = eos.integer(0, INT32_MAX);
  const StoredTensor multipliers =
      stored.multipliers ? stored.multipliers : container.find(stem + kMultipliers);
  if (!multipliers || !stored.sizes) {
    expect_more_than_the_table(container, stem, multipliers ? kSizes : kMultipliers);
  }
  const int64_t seed = config["seed"] ? config["seed"].integer() : kQwenSeed;
  hash.multipliers = multipliers ? read_multipliers(multipliers, shape)
                                 : qwen_multipliers(seed, position_of(container, layer),
                                                    hash.vocab_size, shape.order);
  expect_known_embedding(container, stem);
  return hash;
}

TableShape table_shape(const Container& container, int32_t layer) {
  const std::string stem = prefix(container, layer);
  TableShape shape{shape_of(container).row_width};
  // The stored constants may be in a file that a table alone does not need.
  for (const std::string& name : {stem + kSizes, stem + kOffsets}) {
    if (container.has(name) && !container.find_readable(name)) return shape;
  }
  const HashTensors stored = head_tensors(container, stem);
  shape.least_rows = rows_needed(heads_of(container, stored, layer));
  if (stored.sizes) return shape;
  const Json multiple = layer_setting(container, "make_ngram_vocab_size_divisible_by");
  shape.most_rows = round_up(shape.least_rows, size_of(multiple, 128));
  shape.derived_from =
      "ngram_vocab_size_base, make_ngram_vocab_size_divisible_by and ple_layer_ids";
  return shape;
}

std::string conv_name(const Container& container, const std::string& stem) {
  return stem + (container.has(stem + kMtplxConv) ? kMtplxConv : kConv);
}

TableDescription table(const Container& container, int32_t layer, const TableShape& shape) {
  const std::string stem = prefix(container, layer);
  Overlay own = read_own_overlay(container, stem + kTable, shape.width);
  StoredMatrix matrix =
      read_layer_table(container, stem + kTable, shape, layers(container).size() == 1);
  expect_known_embedding(container, stem);
  return {kQwenFamily, layer, dtype_of(matrix, likely_dtype(container, conv_name(container, stem))),
          std::move(matrix), std::move(own)};
}

void mixer(const Container& container, LayerDescription& d) {
  const std::string stem = prefix(container, d.layer);
  d.family = kQwenFamily;
  const LayerShape& shape = d.mixer.shape = shape_of(container);
  d.mixer.epsilon = d.mixer.conv_epsilon =
      epsilon_of(text_config(container)["rms_norm_eps"], kQwenEpsilon);
  const int64_t embed_width = shape.embed_width();
  d.mixer.projection = {read_matrix(container, stem + "key_proj", shape.channels(), embed_width),
                        read_matrix(container, stem + "value_proj", shape.width, embed_width)};
  const StoredTensor conv = container.get(conv_name(container, stem));
  d.mixer.conv = read_conv(conv, shape);
  d.dtype = dtype_of(d.mixer.projection[0], conv.dtype);
  d.mixer.key_norm = read_norm(container.get(stem + "norm_key.weight"), shape);
  d.mixer.query_norm = read_norm(container.get(stem + "norm_query.weight"), shape);
  d.mixer.conv_norm = read_norm(container.get(stem + "norm_conv.weight"), shape);
  expect_all_taken(container, stem,
                   [&](const auto& name) { return name.starts_with(stem + kEmbedding); });
}

/// mlx-serve's statement. Its packs with a table in a side file have the 1 unless they say so.
std::optional<NormMark> stated_norms(const Container& container) {
  if (const Json stated = layer_setting(container, "qwen4_norm_convention")) {
    if (stated.text() != "delta" && stated.text() != "folded") {
      bad_checkpoint("{} is '{:.40}', but must be delta or folded", stated.where(), stated.text());
    }
    return NormMark{stated.text() == "delta", "its qwen4_norm_convention"};
  }
  if (container.config["ngram_table"] || text_config(container)["ngram_table"])
    return NormMark{false, "mlx-serve's ngram_table"};
  return {};
}

/// transformers stores w, and mlx-lm 1 + w. The other MLX converters differ under the same names.
std::optional<NormMark> norm_mark(const Container& container, int32_t layer) {
  if (auto stated = stated_norms(container)) return stated;
  const std::string stem = prefix(container, layer);
  if (container.has(stem + kMtplxConv)) return NormMark{false, "MTPLX's layout"};
  const Shape conv = container.get(stem + kConv).shape;
  const std::string writer = container.metadata["format"].text_or("");
  const bool numbered = container.has(stem + kTable + ".0.weight");
  const bool mlx_conv = conv.rank() == 3 && conv[1] > 1;
  if (numbered && (mlx_conv ? writer != "pt" : writer == "mlx")) {
    return NormMark{false, "mlx-lm's layout"};
  }
  const bool mlx_names =
      stem.starts_with("language_model.") || container.has(stem + kTable + ".shards.0.weight");
  const bool torch_conv = conv.rank() == 3 && conv[2] > 1;
  if (mlx_conv || mlx_names || writer == "mlx" || (!torch_conv && writer != "pt")) return {};
  return NormMark{true, "transformers' layout"};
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

const Family kQwen = {.recognises = recognises,
                      .layers = layers,
                      .prefix = prefix,
                      .hash = hash,
                      .table_shape = table_shape,
                      .table = table,
                      .mixer = mixer,
                      .norm_mark = norm_mark,
                      .settings = kSettings};

}  // namespace engram
