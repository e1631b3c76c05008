#include "mixer/kernels.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/gate.hpp"

namespace engram {

MixerConstants::MixerConstants(const MixerDescription& description, DType activations)
    : shape(description.shape),
      dtype(activations),
      epsilon(description.epsilon),
      conv_epsilon(description.conv_epsilon),
      gate_weight(shape.channels()),
      taps(shape.conv_kernel * shape.channels()),
      row_norm(description.row_norm),
      value_norm(description.value_norm),
      stream_offsets(description.stream_offsets) {
  for (int64_t i = 0; i < shape.channels(); ++i) {
    gate_weight[i] = description.key_norm[i] * description.query_norm[i];
    for (int64_t j = 0; j < shape.conv_kernel; ++j) {
      taps[j * shape.channels() + i] =
          description.conv[i * shape.conv_kernel + j] * description.conv_norm[i];
    }
  }
}

float MixerConstants::value_scale(float gate, float value_squares) const {
  const auto width = static_cast<float>(shape.width);
  return value_norm.empty() ? norm_scale_of(gate, value_squares, width, conv_epsilon)
                            : inverse_rms(value_squares, width, epsilon);
}

SlotLayout MixerConstants::slot_layout(int32_t max_rollback) const {
  constexpr int32_t kMaxRollback = 4096;
  if (max_rollback < 0 || max_rollback > kMaxRollback) {
    bad_value("max_rollback: {} is not from 0 to {}", max_rollback, kMaxRollback);
  }
  SlotLayout layout{std::max(shape.order - 1, shape.conv_history()) + max_rollback, max_rollback};
  if (shape.conv_history() > 0) {
    layout.scale_bytes = static_cast<int32_t>(bytes_of(DType::kF32, shape.streams));
    layout.value_bytes = static_cast<int32_t>(bytes_of(dtype, shape.width));
  }
  return layout;
}

}  // namespace engram
