// Qwen3.8-Flash-Next in GGUF, as llama.cpp's converter writes it. The norms' 1 is already added.
#include "base/error.hpp"
#include "checkpoint/families/qwen.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/matrix.hpp"

namespace engram {
namespace {

constexpr const char* kTable = "per_layer_token_embd";

Json key(const Container& container, const std::string& name) {
  return container.config["qwen4exp." + name];
}

// Gemma has a tensor with the table's name, so only the architecture tells.
bool recognises(const Container& container) {
  return container.kind == "gguf" && container.config["general.architecture"].text() == "qwen4exp";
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

LayerDescription describe(const Container& container, int32_t layer) {
  LayerDescription d{.family = kQwenFamily, .layer = layer};
  d.mixer.shape = {.streams = size_of(key(container, "hyper_connection.count")),
                   .width = size_of(key(container, "embedding_length")),
                   .order = size_of(key(container, "ple.ngram_size")),
                   .heads_per_order = size_of(key(container, "ple.heads_per_ngram")),
                   .row_width = size_of(key(container, "embedding_length_per_layer_input")),
                   .conv_kernel = size_of(key(container, "ple.conv_kernel"))};
  d.mixer.shape.dilation = d.mixer.shape.order;
  const LayerShape& shape = d.mixer.shape;
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  d.mixer.epsilon = d.mixer.conv_epsilon =
      epsilon_of(key(container, "attention.layer_norm_rms_epsilon"), kQwenEpsilon);

  d.hash.vocab_size = vocab_size_of(container);
  d.hash.eos = d.hash.fill = key(container, "ple.eos_token_id").integer(0, INT32_MAX);
  d.hash.multipliers = key(container, "ple.layer_multipliers").integers(INT64_MIN, INT64_MAX);
  d.hash.sizes = key(container, "ple.head_vocab_sizes").integers(1, INT64_MAX);
  d.hash.offsets = key(container, "ple.head_offsets").integers(0, INT64_MAX);
  d.table = read_table(container, kTable, rows_needed(d.hash), shape.row_width);

  const std::string stem = fmt::format("blk.{}.ple_", layer);
  d.mixer.projection = {read_matrix(container, stem + "key", shape.channels(), shape.embed_width()),
                        read_matrix(container, stem + "value", shape.width, shape.embed_width())};
  // A projection that was decoded at load reads as float32, like the ones that stay quantized.
  d.dtype = dtype_of(d.mixer.projection[0], DType::kF32);
  d.mixer.key_norm = read_floats(container.get(stem + "norm_key.weight"), shape.channels());
  d.mixer.query_norm = read_floats(container.get(stem + "norm_query.weight"), shape.channels());
  d.mixer.conv_norm = read_floats(container.get(stem + "norm_conv.weight"), shape.channels());
  d.mixer.conv = read_conv(container.get(stem + "conv1d.weight"), shape);
  return d;
}

}  // namespace

const Family kQwenGguf = {recognises, layers, nullptr, describe};

}  // namespace engram
