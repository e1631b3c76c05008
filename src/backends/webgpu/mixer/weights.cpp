#include "backends/webgpu/mixer/weights.hpp"

#include <algorithm>

namespace engram::webgpu {
namespace {

template <class T>
Constant upload_all(Memory& memory, const std::vector<T>& values) {
  return upload_constant(memory, values.data(), std::ssize(values) * int64_t{sizeof(T)});
}

}  // namespace

Constant upload_constant(Memory& memory, const void* data, int64_t bytes) {
  Constant constant{memory.allocate(bytes), bytes};
  memory.upload(address_of(constant.buffer), data, bytes, {});
  return constant;
}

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
      multipliers(upload_all(memory, layer.hash.multipliers)),
      heads(upload_all(memory, layer.heads)),
      token_map(upload_all(memory, layer.hash.token_map)),
      gate_weight(upload_padded(memory, layer.gate_weight, layer.shape.width)),
      taps(upload_padded(memory, layer.taps, layer.shape.width)) {
  static_assert(sizeof(HeadRange) == 3 * sizeof(int64_t), "lib/hash.wgsl reads it so");
}

}  // namespace engram::webgpu
