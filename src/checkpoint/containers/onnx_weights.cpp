// The matrices of ONNX's Gather, GatherBlockQuantized, MatMul and MatMulNBits.
#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "checkpoint/containers/onnx.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/small_weights.hpp"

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
  const StoredTensor stored = constant_input(container, node, 1);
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
  expect_attribute(node, "K", inputs, inputs);
  expect_attribute(node, "N", outputs, outputs);
  expect_attribute(node, "weight_prepacked", 0, 0);
  if (inputs % block != 0) {
    bad_checkpoint("{} has blocks of {}, but they must divide its {} inputs", node.where(), block,
                   inputs);
  }
  const int64_t blocks = inputs / block;
  MatrixParts parts{constant_input(container, node, 1)};
  expect_packed(parts.codes, outputs * inputs * bits / 8);
  expect_shape(parts.codes, {outputs, blocks, block * bits / 8});
  parts.codes.shape = {outputs, inputs * bits / 8};
  const auto scales = read_float_rows(constant_input(container, node, 2), outputs, blocks);

  const StoredTensor zeros =
      node.input(3).empty() ? StoredTensor{} : constant_input(container, node, 3);
  const int64_t zero_stride = ceil_div(blocks * bits, 8);
  std::vector<float> points(scales.size(), static_cast<float>(1 << (bits - 1)));
  if (is_float(zeros.dtype)) {
    points = read_float_rows(zeros, outputs, blocks);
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

int32_t width_of(const StoredTensor& table) {
  return static_cast<int32_t>(clamp(table.shape.rank() == 2 ? table.shape[1] : 1, 1, 1 << 20));
}

void add_gather_scales(const Container& container, const OnnxNode& gather, int64_t width,
                       MatrixParts& parts) {
  expect_attribute(gather, "gather_axis", 0, 0);
  if (gather.attributes["quantize_axis"].integer_or(1, -2, 1) != -1) {
    expect_attribute(gather, "quantize_axis", 1, 1);
  }
  if (parts.codes.dtype != DType::kE4M3 && parts.codes.dtype != DType::kE2M1) {
    bad_checkpoint("{} has the type {}, but must be float8_e4m3fn or float4e2m1",
                   parts.codes.where(), parts.codes.type);
  }
  parts.scales = constant_input(container, gather, 2);
  expect_float(parts.scales);
  parts.block_columns = gather.attributes["block_size"].integer_or(128, 0, INT32_MAX);
  const int64_t blocks = parts.block_columns == 0 ? 1 : ceil_div(width, parts.block_columns);
  if (parts.scales.shape.elements() == 1 && parts.codes.dtype == DType::kE4M3) {
    parts.scale = read_floats(std::exchange(parts.scales, {}), 1)[0];
  } else if (parts.scales.shape.rank() != 2 || parts.scales.shape[1] != blocks) {
    bad_checkpoint("{} has the shape {}, but a block_size of {} gives each row {} scales",
                   parts.scales.where(), parts.scales.shape.text(), parts.block_columns, blocks);
  }
}

}  // namespace

StoredMatrix read_onnx_table(const Container& container, const OnnxNode& gather) {
  expect_known(container, gather);
  MatrixParts parts{constant_input(container, gather, 0)};
  const int32_t width = width_of(parts.codes);
  if (gather.op == "Gather") {
    expect_attribute(gather, "axis", 0, 0);
  } else {
    add_gather_scales(container, gather, width, parts);
  }
  return table_matrix_of(parts, width);
}

std::optional<StoredMatrix> read_onnx_matrix(const Container& container, const std::string& name) {
  if (!container.graph) return {};
  const OnnxNode* gather =
      container.graph->gather_of(container.has(name) ? name : name + ".weight");
  if (gather != nullptr && gather->op != "Gather") return read_onnx_table(container, *gather);
  if (!container.has(name)) return {};
  const StoredTensor stored = container.get(name);
  // A function or a branch may gather it, and would not go by the names of the other tensors.
  if (is_float(stored.dtype)) {
    return gather != nullptr ? read_onnx_table(container, *gather)
                             : table_matrix_of({stored}, width_of(stored));
  }
  if (gather == nullptr && (stored.dtype == DType::kE4M3 || stored.dtype == DType::kE2M1)) {
    bad_checkpoint("{} holds codes, but no gather of the main graph reads it to give their scales",
                   stored.where());
  }
  return {};
}

StoredMatrix read_onnx_projection(const Container& container, const OnnxNode& node, int64_t outputs,
                                  int64_t inputs) {
  const auto read = node.op == "MatMul" ? dense_parts : quantized_parts;
  return matrix_of(read(container, node, outputs, inputs), static_cast<int32_t>(inputs));
}

}  // namespace engram
