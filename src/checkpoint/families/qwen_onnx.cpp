// Qwen3.8-Flash-Next as onnxruntime-genai exports it. Weights are found by following the graph,
// because their names change with the export's options.
#include <charconv>

#include "base/error.hpp"
#include "checkpoint/families/onnx_layer.hpp"
#include "checkpoint/families/qwen.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/small_weights.hpp"

namespace engram {
namespace {

bool recognises(const Container& container) { return container.graph != nullptr; }

/// The number after `word` in a name; 0 without one.
int64_t layer_in(std::string_view name, std::string_view word) {
  const size_t at = name.find(word);
  uint16_t layer = 0;
  if (at == name.npos) return 0;
  std::from_chars(name.data() + at + word.size(), name.data() + name.size(), layer);
  return layer;
}

/// By the name of each gate's key norm. In the table's file alone, only the hash's state tells.
std::vector<int64_t> layers(const Container& container) {
  std::vector<int64_t> all;
  for (const OnnxNode* gate : container.graph->gates()) {
    all.push_back(layer_in(gate->input(3), "layers."));
  }
  const auto hashes = container.graph->hashes();
  if (all.empty() && !hashes.empty()) all.push_back(layer_in(hashes[0]->input(3), "past."));
  return all;
}

HashDescription hash(const Container& container, int32_t /*layer*/) {
  const OnnxNode& node = match_hash(container);
  const LayerShape shape{.streams = 1,
                         .width = 1,
                         .order = size_of(node.attributes["max_ngram_size"]),
                         .heads_per_order = size_of(node.attributes["n_head_per_ngram"]),
                         .row_width = 1};
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  const int shift = node.op.starts_with("Varlen") ? 1 : 0;  // for cumulative_sequence_length
  HashDescription hash;
  hash.vocab_size =
      container.config["model"]["vocab_size"].integer_or(kUnknownVocabSize, 1, INT32_MAX);
  const StoredTensor multipliers = constant_input(container, node, 1);
  if (multipliers.dtype != DType::kI64) {
    bad_checkpoint("{} has the type {}, but must be int64", multipliers.where(), multipliers.type);
  }
  hash.multipliers = read_multipliers(multipliers, shape);
  hash.sizes = read_head_values(constant_input(container, node, 2), shape);
  const std::string& offsets = node.input(4 + shift);
  hash.offsets = offsets.empty()
                     ? std::vector<int64_t>(shape.heads())
                     : read_head_values(constant_input(container, node, 4 + shift), shape);
  const std::string& eos = node.input(5 + shift);
  hash.fill = eos.empty() ? node.attributes["pad_id"].integer()
                          : read_integers(constant_input(container, node, 5 + shift), 1)[0];
  if (!eos.empty() && node.attributes["reset_on_eos"].integer_or(0, 0, 1) == 1) {
    hash.eos = hash.fill;
  }
  return hash;
}

TableDescription table(const Container& container, int32_t layer, const TableShape& /*shape*/) {
  StoredMatrix matrix = read_onnx_table(container, match_gather(container));
  const auto gates = container.graph->gates();
  const DType layer_dtype =
      gates.empty() ? DType::kNone : container.find_readable(gates[0]->input(3)).dtype;
  return {kQwenFamily, layer, dtype_of(matrix, layer_dtype), std::move(matrix)};
}

void read_convolution(const Container& container, const OnnxMixer& nodes, MixerDescription& mixer) {
  const Json activation = nodes.conv.attributes["activation"];
  if (activation.text_or("none") != "silu" && activation.text_or("none") != "swish") {
    bad_checkpoint("{} must be silu in an Engram layer", activation.where());
  }
  expect_attribute(nodes.conv, "ndim", 1, 1);
  const StoredTensor weight = constant_input(container, nodes.conv, 1);
  mixer.shape.conv_kernel =
      static_cast<int32_t>(clamp(weight.shape.elements() / mixer.shape.channels(), 1, 1 << 20));
  mixer.shape.dilation = size_of(nodes.conv.attributes["dilation"], 1);
  mixer.conv = read_conv(weight, mixer.shape);
  mixer.conv_norm = read_norm(constant_input(container, nodes.gate, 5), mixer.shape);
}

void mixer(const Container& container, LayerDescription& d) {
  const OnnxMixer nodes = match_mixer(container);
  const OnnxNode& gate = nodes.gate;
  d.family = kQwenFamily;
  const StoredTensor key_norm = constant_input(container, gate, 3);
  if (key_norm.shape.rank() != 2) {
    bad_checkpoint("{} has the shape {}, but must be (streams, width)", key_norm.where(),
                   key_norm.shape.text());
  }
  d.mixer.shape = {.streams = static_cast<int32_t>(clamp(key_norm.shape[0], 0, INT32_MAX)),
                   .width = static_cast<int32_t>(clamp(key_norm.shape[1], 0, INT32_MAX)),
                   .order = d.hash.order(),
                   .heads_per_order = d.hash.heads() / (d.hash.order() - 1),
                   .row_width = d.table.format.width};
  validate(d.mixer.shape, ENGRAM_ERROR_CHECKPOINT);
  d.mixer.epsilon = d.mixer.conv_epsilon = epsilon_of(gate.attributes["epsilon"], 1e-5F);
  d.mixer.key_norm = read_norm(key_norm, d.mixer.shape);
  d.mixer.query_norm = read_norm(constant_input(container, gate, 4), d.mixer.shape);
  d.dtype = is_float(key_norm.dtype) ? key_norm.dtype : DType::kF32;
  const int64_t inputs = d.mixer.shape.embed_width();
  d.mixer.projection = {
      read_onnx_projection(container, nodes.key, d.mixer.shape.channels(), inputs),
      read_onnx_projection(container, nodes.value, d.mixer.shape.width, inputs)};
  read_convolution(container, nodes, d.mixer);
}

}  // namespace

const Family kQwenOnnx = {
    .recognises = recognises, .layers = layers, .hash = hash, .table = table, .mixer = mixer};

}  // namespace engram
