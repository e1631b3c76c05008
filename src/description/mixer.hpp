// All of a layer that follows the lookup, as data: the projection, the gate and the convolution.
#pragma once

#include <vector>

#include "formats/rows.hpp"

namespace engram {

constexpr int32_t kMaxConvKernel = 64;

struct LayerShape {
  int32_t streams = 0;          // C
  int32_t width = 0;            // D
  int32_t order = 0;            // N
  int32_t heads_per_order = 0;  // H
  int32_t row_width = 0;
  int32_t conv_kernel = 0;  // 0 without a convolution
  int32_t dilation = 1;

  ENGRAM_HD int32_t heads() const { return (order - 1) * heads_per_order; }
  ENGRAM_HD int64_t channels() const { return int64_t{streams} * width; }
  ENGRAM_HD int64_t embed_width() const { return int64_t{heads()} * row_width; }
  /// Outputs of the projection: a key for each stream, then the value.
  ENGRAM_HD int64_t projected_width() const { return channels() + width; }
  ENGRAM_HD int32_t conv_history() const {
    return conv_kernel > 0 ? (conv_kernel - 1) * dilation : 0;
  }
};

struct MixerDescription {
  LayerShape shape;
  float epsilon = 0;       // of every norm but the convolution's
  float conv_epsilon = 0;  // of the norm before the convolution

  std::vector<StoredMatrix> projection;  // stacked: [projected_width, embed_width]
  std::vector<float> bias;               // [projected_width], or empty

  // Norm weights are whole factors: a family's "1 +" is already added.
  std::vector<float> key_norm;    // [channels]
  std::vector<float> query_norm;  // [channels]
  std::vector<float> conv_norm;   // [channels], or empty without a convolution
  std::vector<float> conv;        // [channels, conv_kernel]

  // Each may be empty, and is with a convolution. With all three, a stream's memory term is
  // (gate + stream_offsets) * norm(value), and the projection takes each row's own norm.
  std::vector<float> row_norm;        // [embed_width]
  std::vector<float> value_norm;      // [width]
  std::vector<float> stream_offsets;  // [channels]
};

/// Throws `status` for a shape past the library's limits. Sizes computed from a valid shape
/// cannot overflow.
void validate(const LayerShape& shape, engram_status status);

/// Throws `status` unless the weights fit the shape.
void validate(const MixerDescription& mixer, engram_status status);

}  // namespace engram
