// Qwen3.8-Flash-Next as onnxruntime-genai exports it. Weights are found by following the graph from
// its EngramGate node, because their names change with the export's options.
#include <algorithm>
#include <charconv>

#include "base/error.hpp"
#include "checkpoint/containers/onnx.hpp"
#include "checkpoint/families/qwen.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/small_weights.hpp"

namespace engram {
namespace {

constexpr auto is_gate = [](const OnnxNode& node) { return node.op == "EngramGate"; };

bool recognises(const Container& container) { return container.graph != nullptr; }

/// The number after `word` in a name; 0 without one.
int64_t layer_in(std::string_view name, std::string_view word) {
  const size_t at = name.find(word);
  uint16_t layer = 0;
  if (at != name.npos)
    std::from_chars(name.data() + at + word.size(), name.data() + name.size(), layer);
  return layer;
}

/// By the name of each gate's key norm. In the table's file alone, only the hash's state tells.
std::vector<int64_t> layers(const Container& container) {
  const OnnxGraph& graph = *container.graph;
  std::vector<int64_t> all;
  for (const OnnxNode& node : graph.nodes) {
    if (is_gate(node)) all.push_back(layer_in(node.input(3), "layers."));
  }
  if (!all.empty()) return all;
  for (const OnnxNode& node : graph.nodes) {
    if (graph.reads_table(node))
      return {layer_in(graph.source_of(node.input(1))->input(3), "past.")};
  }
  return {};
}

const OnnxNode& only_node(const Container& container, const char* what,
                          FunctionRef<bool(const OnnxNode&)> matches) {
  std::vector<const OnnxNode*> found;
  for (const OnnxNode& node : container.graph->nodes) {
    if (matches(node)) found.push_back(&node);
  }
  if (found.size() != 1) {
    bad_checkpoint("{}: the graph has {} nodes for {}, but must have one", container.path,
                   found.size(), what);
  }
  return *found[0];
}

const OnnxNode& gather_node(const Container& container) {
  return only_node(container, "the table",
                   [&](const OnnxNode& node) { return container.graph->reads_table(node); });
}

HashDescription hash(const Container& container, int32_t /*layer*/) {
  const OnnxNode& node = *container.graph->source_of(gather_node(container).input(1));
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
  const StoredTensor multipliers = container.get(node.input(1));
  if (multipliers.dtype != DType::kI64) {
    bad_checkpoint("{} has the type {}, but must be int64", multipliers.where(), multipliers.type);
  }
  hash.multipliers = read_multipliers(multipliers, shape);
  hash.sizes = read_head_values(container.get(node.input(2)), shape);
  const std::string& offsets = node.input(4 + shift);
  hash.offsets = offsets.empty() ? std::vector<int64_t>(shape.heads())
                                 : read_head_values(container.get(offsets), shape);
  const std::string& eos = node.input(5 + shift);
  hash.fill =
      eos.empty() ? node.attributes["pad_id"].integer() : read_integers(container.get(eos), 1)[0];
  if (!eos.empty() && node.attributes["reset_on_eos"].integer_or(0, 0, 1) == 1) {
    hash.eos = hash.fill;
  }
  return hash;
}

TableDescription table(const Container& container, int32_t layer, const TableShape& /*shape*/) {
  StoredMatrix matrix = read_onnx_table(container, gather_node(container));
  const auto gate = std::ranges::find_if(container.graph->nodes, is_gate);
  const DType layer_dtype = gate == container.graph->nodes.end()
                                ? DType::kNone
                                : container.find_readable(gate->input(3)).dtype;
  return {kQwenFamily, layer, dtype_of(matrix, layer_dtype), std::move(matrix)};
}

void read_convolution(const Container& container, const OnnxNode& gate, LayerDescription& d) {
  const OnnxNode& conv = only_node(container, "the convolution", [&](const OnnxNode& node) {
    return node.op.ends_with("CausalConvWithState") &&
           container.graph->source_of(node.input(0)) == &gate;
  });
  const std::string activation = conv.attributes["activation"].text_or("none");
  if ((activation != "silu" && activation != "swish") ||
      !conv.input(conv.op.starts_with("Varlen") ? 3 : 2).empty()) {
    bad_checkpoint("{} must be silu, and the convolution must have no bias",
                   conv.attributes["activation"].where());
  }
  const StoredTensor weight = container.get(conv.input(1));
  d.mixer.shape.conv_kernel =
      static_cast<int32_t>(clamp(weight.shape.elements() / d.mixer.shape.channels(), 1, 1 << 20));
  d.mixer.shape.dilation = size_of(conv.attributes["dilation"], 1);
  d.mixer.conv = read_conv(weight, d.mixer.shape);
  d.mixer.conv_norm = read_norm(container.get(gate.input(5)), d.mixer.shape);
}

void mixer(const Container& container, LayerDescription& d) {
  if (!container.graph->has_gate()) {
    bad_checkpoint(
        "{}: this has only the layer's table, and no .onnx file beside it has the EngramGate node",
        container.path);
  }
  const OnnxNode& gate = only_node(container, "EngramGate", is_gate);
  d.family = kQwenFamily;
  const StoredTensor key_norm = container.get(gate.input(3));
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
  d.mixer.query_norm = read_norm(container.get(gate.input(4)), d.mixer.shape);
  d.dtype = is_float(key_norm.dtype) ? key_norm.dtype : DType::kF32;
  const int64_t inputs = d.mixer.shape.embed_width();
  d.mixer.projection = {
      read_onnx_projection(container, gate.input(0), d.mixer.shape.channels(), inputs),
      read_onnx_projection(container, gate.input(2), d.mixer.shape.width, inputs)};
  read_convolution(container, gate, d);
}

}  // namespace

const Family kQwenOnnx = {
    .recognises = recognises, .layers = layers, .hash = hash, .table = table, .mixer = mixer};

}  // namespace engram
