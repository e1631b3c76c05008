#pragma once

#include "backends/cuda/common/stream.hpp"

namespace engram::cuda {

/// FP8 weights have a float32 scale for each tile of this size.
constexpr int kScaleRows = 16;
constexpr int kScaleColumns = 32;

struct WeightMatrix {
  const void* data;     // [outputs, inputs] of dtype, or e4m3 codes
  const float* scales;  // [outputs / kScaleRows, inputs / kScaleColumns], exactly with codes
  const void* bias;     // [outputs] of dtype, optional
  int64_t outputs;
  int32_t inputs;
  DType dtype;  // of the rows and the result too
};

/// The most tokens that stream_weights takes; 0 if it cannot take the matrix.
int most_streamed_tokens(const WeightMatrix& weights);

/// out: [tokens, outputs]; rows: [tokens, inputs], aligned to 16 bytes.
void stream_weights(const WeightMatrix& weights, const void* rows, int tokens, void* out,
                    const Stream& stream);

/// Whether widen_weights takes the matrix on the current device.
bool can_widen_weights(const WeightMatrix& weights);

/// Like stream_weights, for FP8 weights and more tokens.
void widen_weights(const WeightMatrix& weights, const void* rows, int64_t tokens, void* out,
                   const Stream& stream);

/// Dequantizes `count` rows of FP8 weights into `out`, [count, inputs].
void expand_weights(const WeightMatrix& weights, int64_t first, int64_t count, void* out,
                    const Stream& stream);

}  // namespace engram::cuda
