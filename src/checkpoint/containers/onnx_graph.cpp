#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/containers/onnx.hpp"
#include "checkpoint/matrix.hpp"

namespace engram {
namespace {

template <class Word>
void transpose(const uint8_t* from, int64_t rows, int64_t columns, Word* to) {
  constexpr int64_t kTile = 32;
  for (int64_t first = 0; first < rows; first += kTile) {
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t r = first; r < std::min(rows, first + kTile); ++r) {
        to[c * rows + r] = load<Word>(from + (r * columns + c) * sizeof(Word));
      }
    }
  }
}

/// MatMul holds one column for each output.
MatrixParts dense_parts(const Container& container, const OnnxNode& node, int64_t outputs,
                        int64_t inputs) {
  const StoredTensor stored = container.get(node.input(1));
  expect_shape(stored, {inputs, outputs});
  expect_float(stored);
  const StoredTensor rows = allocate_tensor(stored.name, stored.dtype, {outputs, inputs});
  if (container.shapes_only) return {rows};
  if (stored.dtype == DType::kF32) {
    transpose(stored.read().get(), inputs, outputs, rows.extent.data.as<uint32_t>());
  } else {
    transpose(stored.read().get(), inputs, outputs, rows.extent.data.as<uint16_t>());
  }
  return {rows};
}

void expect_packed(const StoredTensor& tensor, int64_t bytes) {
  if (tensor.dtype == DType::kU8 && tensor.shape.elements() == bytes) return;
  bad_checkpoint("{} is {} {}, but this layer needs {} bytes of uint8", tensor.where(), tensor.type,
                 tensor.shape.text(), bytes);
}

/// MatMulNBits' (code - zero) * scale is an affine format whose bias is -zero * scale.
MatrixParts quantized_parts(const Container& container, const OnnxNode& node, int64_t outputs,
                            int64_t inputs) {
  const auto bits = static_cast<int>(node.attributes["bits"].integer_or(4, 2, 8));
  const int64_t block = node.attributes["block_size"].integer(16, 1 << 20);
  const bool prepacked = node.attributes["weight_prepacked"].integer_or(0, 0, INT32_MAX) != 0;
  if (inputs % block != 0 || prepacked || !node.input(4).empty() || !node.input(5).empty()) {
    bad_checkpoint(
        "{}: the MatMulNBits of {:.200} must have whole blocks, and no prepacked weights, "
        "g_idx or bias",
        container.path, node.input(1));
  }
  const int64_t blocks = inputs / block;
  MatrixParts parts{container.get(node.input(1))};
  expect_packed(parts.codes, outputs * inputs * bits / 8);
  parts.codes.shape = {outputs, inputs * bits / 8};
  const auto scales = read_floats(container.get(node.input(2)), outputs * blocks);

  const StoredTensor zeros = node.input(3).empty() ? StoredTensor{} : container.get(node.input(3));
  const int64_t zero_stride = ceil_div(blocks * bits, 8);
  std::vector<float> points(scales.size(), static_cast<float>(1 << (bits - 1)));
  if (is_float(zeros.dtype)) {
    points = read_floats(zeros, outputs * blocks);
  } else if (zeros) {
    expect_packed(zeros, outputs * zero_stride);
    const auto packed = zeros.read();
    for (int64_t i = 0; i < outputs * blocks; ++i) {
      const uint8_t* row = packed.get() + i / blocks * zero_stride;
      points[i] = static_cast<float>(packed_code(row, bits, i % blocks));
    }
  }
  parts.scales = allocate_tensor(node.input(2), DType::kF32, {outputs, blocks});
  parts.biases = allocate_tensor(node.input(3), DType::kF32, {outputs, blocks});
  for (int64_t i = 0; i < outputs * blocks; ++i) {
    parts.scales.extent.data.as<float>()[i] = scales[i];
    parts.biases.extent.data.as<float>()[i] = -points[i] * scales[i];
  }
  return parts;
}

void expect_attribute(const OnnxNode& node, const char* name, int64_t fallback, int64_t value) {
  if (node.attributes[name].integer_or(fallback, INT64_MIN, INT64_MAX) != value) {
    bad_checkpoint("{} must be {} in an Engram layer", node.attributes[name].where(), value);
  }
}

}  // namespace

const std::string& OnnxNode::input(size_t index) const {
  static const std::string none;
  return index < inputs.size() ? inputs[index] : none;
}

const OnnxNode* OnnxGraph::source_of(const std::string& value) const {
  constexpr std::array kPassing = {"Reshape", "Squeeze",  "Unsqueeze", "Flatten",
                                   "Cast",    "Identity", "Transpose", "Where"};
  constexpr int kLongestChain = 16;  // also ends a cycle
  const std::string* name = &value;
  for (int step = 0; step < kLongestChain; ++step) {
    const auto found = producers.find(*name);
    if (name->empty() || found == producers.end()) break;
    const OnnxNode& node = nodes[found->second];
    if (std::find(kPassing.begin(), kPassing.end(), node.op) == kPassing.end()) return &node;
    name = &node.input(node.op == "Where" ? 1 : 0);
  }
  return nullptr;
}

bool OnnxGraph::reads_table(const OnnxNode& node) const {
  if (node.op != "GatherBlockQuantized" && node.op != "Gather") return false;
  const OnnxNode* ids = source_of(node.input(1));
  return ids != nullptr && ids->op.ends_with("NGramHashMapping");
}

bool OnnxGraph::has_table() const {
  return std::any_of(nodes.begin(), nodes.end(), [&](const auto& n) { return reads_table(n); });
}

bool OnnxGraph::has_gate() const {
  return std::any_of(nodes.begin(), nodes.end(),
                     [](const auto& n) { return n.op == "EngramGate"; });
}

const OnnxNode* OnnxGraph::gather_of(const std::string& name) const {
  for (const OnnxNode& node : nodes) {
    const bool reads = node.input(0) == name || node.input(0) == name + ".weight";
    if (reads && node.op == "GatherBlockQuantized") return &node;
  }
  return nullptr;
}

StoredMatrix read_onnx_table(const Container& container, const OnnxNode& gather) {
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

StoredMatrix read_onnx_projection(const Container& container, const std::string& value,
                                  int64_t outputs, int64_t inputs) {
  const OnnxNode* node = container.graph->source_of(value);
  if (node == nullptr || (node->op != "MatMul" && node->op != "MatMulNBits")) {
    bad_checkpoint("{}: {:.200} comes from {:.40}, but must come from MatMul or MatMulNBits",
                   container.path, value, node == nullptr ? "no node" : node->op);
  }
  const auto read = node->op == "MatMul" ? dense_parts : quantized_parts;
  return matrix_of(read(container, *node, outputs, inputs), static_cast<int32_t>(inputs));
}

}  // namespace engram
