// Qwen3.8-Flash-Next as onnxruntime-genai exports it. Weights are found by following the graph from
// its EngramGate node, because their names change with the export's options.
#include <charconv>

#include "base/error.hpp"
#include "checkpoint/containers/onnx.hpp"
#include "checkpoint/families/qwen.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"

namespace engram {
namespace {

constexpr auto is_gate = [](const OnnxNode& node) { return node.op == "EngramGate"; };

bool recognises(const Container& container) { return container.graph != nullptr; }

/// The number after "layers." in the name of each gate's key norm; 0 without one.
std::vector<int64_t> layers(const Container& container) {
  std::vector<int64_t> all;
  for (const OnnxNode& node : container.graph->nodes) {
    if (!is_gate(node)) continue;
    const std::string_view name = node.input(3);
    const size_t at = name.find("layers.");
    uint16_t layer = 0;
    if (at != name.npos) std::from_chars(name.data() + at + 7, name.data() + name.size(), layer);
    all.push_back(layer);
  }
  return all;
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

void expect_attribute(const OnnxNode& node, const char* name, int64_t fallback, int64_t value) {
  if (node.attributes[name].integer_or(fallback, INT64_MIN, INT64_MAX) != value) {
    bad_checkpoint("{} must be {} in an Engram layer", node.attributes[name].where(), value);
  }
}

void read_hash(const Container& container, const OnnxNode& node, LayerDescription& d) {
  d.mixer.shape.order = size_of(node.attributes["max_ngram_size"]);
  d.mixer.shape.heads_per_order = size_of(node.attributes["n_head_per_ngram"]);
  validate(d.mixer.shape, ENGRAM_ERROR_CHECKPOINT);
  const int shift = node.op.starts_with("Varlen") ? 1 : 0;  // for cumulative_sequence_length
  HashDescription& hash = d.hash;
  hash.vocab_size =
      container.config["model"]["vocab_size"].integer_or(kUnknownVocabSize, 1, INT32_MAX);
  const StoredTensor multipliers = container.get(node.input(1));
  if (multipliers.dtype != DType::kI64) {
    bad_checkpoint("{} has the type {}, but must be int64", multipliers.where(), multipliers.type);
  }
  hash.multipliers = read_integers(multipliers, d.mixer.shape.order);
  hash.sizes = read_integers(container.get(node.input(2)), d.mixer.shape.heads());
  const std::string& offsets = node.input(4 + shift);
  hash.offsets = offsets.empty() ? std::vector<int64_t>(d.mixer.shape.heads())
                                 : read_integers(container.get(offsets), d.mixer.shape.heads());
  const std::string& eos = node.input(5 + shift);
  hash.fill =
      eos.empty() ? node.attributes["pad_id"].integer() : read_integers(container.get(eos), 1)[0];
  if (!eos.empty() && node.attributes["reset_on_eos"].integer_or(0, 0, 1) == 1)
    hash.eos = hash.fill;
}

StoredMatrix table_of(const Container& container, const OnnxNode& gather) {
  MatrixParts parts{container.get(gather.input(0))};
  if (gather.op == "Gather") {
    expect_attribute(gather, "axis", 0, 0);
  } else {
    expect_attribute(gather, "gather_axis", 0, 0);
    expect_attribute(gather, "quantize_axis", 1, 1);
    if (parts.codes.dtype != DType::kE4M3 && parts.codes.dtype != DType::kE2M1) {
      bad_checkpoint("{} has the type {}, but must be float8_e4m3fn or float4e2m1",
                     parts.codes.where(), parts.codes.type);
    }
    parts.scales = container.get(gather.input(2));
    parts.block_columns = gather.attributes["block_size"].integer_or(128, 0, INT32_MAX);
    if (parts.scales.shape.elements() == 1 && parts.codes.dtype == DType::kE4M3) {
      parts.scale = read_floats(parts.scales, 1)[0];
      parts.scales = {};
    }
  }
  const int64_t width = parts.codes.shape.rank() == 2 ? parts.codes.shape[1] : 1;
  return table_matrix_of(parts, static_cast<int32_t>(clamp(width, 1, 1 << 20)));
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
  d.mixer.conv_norm = read_floats(container.get(gate.input(5)), d.mixer.shape.channels());
}

LayerDescription describe(const Container& container, int32_t layer) {
  const OnnxGraph& graph = *container.graph;
  const OnnxNode& gate = only_node(container, "EngramGate", is_gate);
  const OnnxNode& gather = only_node(container, "the table",
                                     [&](const OnnxNode& node) { return graph.reads_table(node); });
  LayerDescription d{.family = kQwenFamily, .layer = layer};
  const StoredTensor key_norm = container.get(gate.input(3));
  if (key_norm.shape.rank() != 2) {
    bad_checkpoint("{} has the shape {}, but must be (streams, width)", key_norm.where(),
                   key_norm.shape.text());
  }
  d.table = table_of(container, gather);
  d.mixer.shape = {.streams = static_cast<int32_t>(clamp(key_norm.shape[0], 0, INT32_MAX)),
                   .width = static_cast<int32_t>(clamp(key_norm.shape[1], 0, INT32_MAX)),
                   .row_width = d.table.format.width};
  read_hash(container, *graph.source_of(gather.input(1)), d);
  d.mixer.epsilon = d.mixer.conv_epsilon = epsilon_of(gate.attributes["epsilon"], 1e-5F);
  d.mixer.key_norm = read_floats(key_norm, d.mixer.shape.channels());
  d.mixer.query_norm = read_floats(container.get(gate.input(4)), d.mixer.shape.channels());
  d.dtype = is_float(key_norm.dtype) ? key_norm.dtype : DType::kF32;
  const int64_t inputs = d.mixer.shape.embed_width();
  d.mixer.projection = {
      read_onnx_projection(container, gate.input(0), d.mixer.shape.channels(), inputs),
      read_onnx_projection(container, gate.input(2), d.mixer.shape.width, inputs)};
  read_convolution(container, gate, d);
  return d;
}

}  // namespace

const Family kQwenOnnx = {recognises, layers, nullptr, describe};

}  // namespace engram
