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

struct ProjectionInput {
  const void* rows;  // [tokens, inputs], aligned to 256 bytes
  int64_t tokens;
  DType dtype;      // the layer's, or kE4M3 if Projection::takes_fp8()
  float scale = 1;  // of the product of kE4M3 rows
};

/// The most tokens that sm90_gemm takes; 0 if it cannot take the matrix on the current device.
int most_staged_tokens(const WeightMatrix& weights);

/// out: [tokens, outputs]. The weights have the dtype of the rows, and their scales are not read.
void sm90_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
               const Stream& stream);

/// The most tokens that gemv takes; 0 if it cannot take the matrix.
int most_streamed_tokens(const WeightMatrix& weights);

/// out: [tokens, outputs]. The rows have the layer's dtype.
void gemv(const WeightMatrix& weights, const ProjectionInput& input, void* out,
          const Stream& stream);

/// Whether sm90_fp8_weight_gemm takes the matrix on the current device.
bool can_widen_weights(const WeightMatrix& weights);

/// Like gemv, for FP8 weights and more tokens.
void sm90_fp8_weight_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
                          const Stream& stream);

/// Dequantizes `count` rows of FP8 weights into `out`, [count, inputs].
void dequantize_weights(const WeightMatrix& weights, int64_t first, int64_t count, void* out,
                        const Stream& stream);

}  // namespace engram::cuda
