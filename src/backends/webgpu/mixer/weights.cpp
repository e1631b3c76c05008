#include "backends/webgpu/mixer/weights.hpp"

#include <algorithm>

namespace engram::webgpu {
namespace {

/// One array, since the tail has no binding to spare.
std::vector<float> stack_value_weights(const MixerConstants& layer) {
  if (!layer.weighs_value()) return {};
  std::vector<float> stacked = layer.stream_offsets;
  stacked.resize(layer.shape.channels());
  stacked.insert(stacked.end(), layer.value_norm.begin(), layer.value_norm.end());
  return stacked;
}

}  // namespace

Constant upload_padded(Memory& memory, const std::vector<float>& values, int64_t width) {
  const int64_t rows = std::ssize(values) / width;
  const int64_t stride = 4 * quads_of(width);
  std::vector<float> padded(rows * stride);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(&values[row * width], width, &padded[row * stride]);
  }
  return upload_all(memory, padded);
}

Weights::Weights(Device& on, Memory& memory, const MixerSetup& setup)
    : device(on),
      layer(setup.constants),
      projection(on, memory, setup),
      gate_weight(upload_padded(memory, layer.gate_weight, layer.shape.width)),
      taps(upload_padded(memory, layer.taps, layer.shape.width)),
      row_norm(upload_padded(memory, layer.row_norm, layer.shape.row_width)),
      value_weights(upload_padded(memory, stack_value_weights(layer), layer.shape.width)) {}

}  // namespace engram::webgpu
