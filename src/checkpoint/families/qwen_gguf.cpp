// Qwen3.8-Flash-Next in GGUF, as llama.cpp's converter writes it. The norms' 1 is already added.
#include "base/error.hpp"
#include "checkpoint/families/qwen.hpp"
#include "checkpoint/families/side_tables.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/small_weights.hpp"

namespace engram {
namespace {

constexpr const char* kTable = "per_layer_token_embd";
constexpr const char* kKeyPrefix = "qwen4exp.";

constexpr const char* kOwnEncoding = "the table has an encoding of ds4's own";
constexpr Setting kSettings[] = {
    {"ple.layers"},
    {"ple.ngram_size"},
    {"ple.heads_per_ngram"},
    {"ple.conv_kernel"},
    {"ple.eos_token_id"},
    {"ple.layer_multipliers"},
    {"ple.head_vocab_sizes"},
    {"ple.head_offsets"},
    {"ple.image_token_id"},  // the id that a caller passes for an image's positions
    // ds4 also notes the table's shape, and what the stored constants were derived from.
    {"ple.row_count"},
    {"ple.row_dimension"},
    {"ple.seed"},
    {"ple.vocab_base"},
    {"ple.vocab_divisor"},
    {"ple.ngram_encoding", kTablePart, kOwnEncoding},
    {"ple.ngram_global_scale", kTablePart, kOwnEncoding}};

Json key(const Container& container, const std::string& name) {
  return container.config[kKeyPrefix + name];
}

// Gemma has a tensor with the table's name, so only the architecture tells.
bool recognises(const Container& container) {
  return container.kind == "gguf" &&
         container.config["general.architecture"].text_or("") == "qwen4exp";
}

std::vector<int64_t> layers(const Container& container) {
  const Json ids = key(container, "ple.layers");
  std::vector<int64_t> all = ids ? layer_list(ids, 0) : std::vector<int64_t>{};
  if (all.size() > 1) {
    bad_checkpoint("{} names {} layers, but GGUF has the table and constants of only one",
                   ids.where(), all.size());
  }
  return all;
}

int64_t vocab_size_of(const Container& container) {
  const Json size =
      key(container, "vocab_size").or_else(container.config["tokenizer.ggml.tokens.length"]);
  return size.integer_or(kUnknownVocabSize, 1, INT32_MAX);
}

LayerShape shape_of(const Container& container) {
  LayerShape shape{.streams = size_of(key(container, "hyper_connection.count")),
                   .width = size_of(key(container, "embedding_length")),
                   .order = size_of(key(container, "ple.ngram_size")),
                   .heads_per_order = size_of(key(container, "ple.heads_per_ngram")),
                   .row_width = size_of(key(container, "embedding_length_per_layer_input")),
                   .conv_kernel = size_of(key(container, "ple.conv_kernel"))};
  shape.dilation = shape.order;
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  return shape;
}

std::vector<int64_t> list_of(const Json& list, int64_t count, int64_t low) {
  std::vector<int64_t> values = list.integers(low, INT64_MAX);
  if (std::ssize(values) == count) return values;
  bad_checkpoint("{} has {} entries, but this layer needs {}", list.where(), values.size(), count);
}

HashDescription hash(const Container& container, int32_t /*layer*/) {
  const LayerShape shape = shape_of(container);
  HashDescription hash{.vocab_size = vocab_size_of(container)};
  hash.eos = hash.fill = key(container, "ple.eos_token_id").integer(0, INT32_MAX);
  hash.multipliers = list_of(key(container, "ple.layer_multipliers"), shape.order, INT64_MIN);
  hash.sizes = list_of(key(container, "ple.head_vocab_sizes"), shape.heads(), 1);
  hash.offsets = list_of(key(container, "ple.head_offsets"), shape.heads(), 0);
  return hash;
}

TableShape table_shape(const Container& container, int32_t layer) {
  return {shape_of(container).row_width, rows_needed(hash(container, layer))};
}

std::string stem_of(int32_t layer) { return fmt::format("blk.{}.ple_", layer); }

TableDescription table(const Container& container, int32_t layer, const TableShape& shape) {
  StoredMatrix matrix = read_layer_table(container, kTable, shape);
  const DType layer_dtype = container.find_readable(stem_of(layer) + "key.weight").dtype;
  return {kQwenFamily, layer, dtype_of(matrix, layer_dtype), std::move(matrix)};
}

void mixer(const Container& container, LayerDescription& d) {
  d.family = kQwenFamily;
  const LayerShape& shape = d.mixer.shape = shape_of(container);
  d.mixer.epsilon = d.mixer.conv_epsilon =
      epsilon_of(key(container, "attention.layer_norm_rms_epsilon"), kQwenEpsilon);
  const std::string stem = stem_of(d.layer);
  d.mixer.projection = {read_matrix(container, stem + "key", shape.channels(), shape.embed_width()),
                        read_matrix(container, stem + "value", shape.width, shape.embed_width())};
  // A projection that was decoded at load reads as float32, like the ones that stay quantized.
  d.dtype = dtype_of(d.mixer.projection[0], DType::kF32);
  d.mixer.key_norm = read_norm(container.get(stem + "norm_key.weight"), shape);
  d.mixer.query_norm = read_norm(container.get(stem + "norm_query.weight"), shape);
  d.mixer.conv_norm = read_norm(container.get(stem + "norm_conv.weight"), shape);
  d.mixer.conv = read_conv(container.get(stem + "conv1d.weight"), shape);
  expect_all_taken(container, stem);
}

}  // namespace

const Family kQwenGguf = {.recognises = recognises,
                          .layers = layers,
                          .hash = hash,
                          .table_shape = table_shape,
                          .table = table,
                          .mixer = mixer,
                          .settings = kSettings,
                          .settings_prefix = kKeyPrefix};

}  // namespace engram
