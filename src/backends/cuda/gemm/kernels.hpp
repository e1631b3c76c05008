// Our GEMM kernels: out[tokens, outputs] = rows[tokens, inputs] * weights transposed + bias.
//
// Each x() has a supports_x() that says which weights it can take. Which is the fastest for a call
// is decided in projection.cpp alone.
#pragma once

#include "backends/cuda/common/stream.hpp"

namespace engram::cuda {

/// FP8 weights have a float32 scale for each tile of this size.
constexpr int kScaleRows = 16;
constexpr int kScaleColumns = 32;

/// A projection's weights on the device, K-major.
struct WeightMatrix {
  const void* data;     // [outputs, inputs] of dtype, or e4m3 codes
  const float* scales;  // [outputs / kScaleRows, inputs / kScaleColumns], exactly with codes
  const void* bias;     // [outputs] of dtype, optional
  int64_t outputs;
  int32_t inputs;
  DType dtype;  // of the rows and the result too
};

/// The GEMM's activations: each token's table rows, side by side.
struct ProjectionInput {
  const void* rows;  // [tokens, inputs], aligned to 256 bytes
  int64_t tokens;
  DType dtype;      // the layer's, or kE4M3 if Projection::takes_fp8()
  float scale = 1;  // of the product of kE4M3 rows
};

/// A GPU and the code that runs on it, as Device gives them.
struct Target {
  int compute_capability;
  int architecture;

  /// Whether the sm90 kernels may be launched. Blackwell can run code built for 90 too, but has no
  /// wgmma. Hopper keeps to Ampere's kernels in a library that was built for Ampere alone.
  bool has_wgmma() const { return compute_capability == 90 && architecture == 90; }
};

/// 16-bit rows, and weights of their dtype or FP8.
bool supports_gemv(const WeightMatrix& weights);
void gemv(const WeightMatrix& weights, const ProjectionInput& input, void* out,
          const Stream& stream);
constexpr int kGemvMaxTokens = 32;

/// Rows and weights of one type, 16-bit or FP8. The weights' scales are not read: the input's scale
/// is for both.
bool supports_sm90_gemm(const WeightMatrix& weights, Target target);
void sm90_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
               const Stream& stream);
constexpr int kSm90GemmMaxTokens = 128;

/// 16-bit rows, and FP8 weights.
bool supports_sm90_fp8_weight_gemm(const WeightMatrix& weights, Target target);
void sm90_fp8_weight_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
                          const Stream& stream);

/// Dequantizes `count` rows of FP8 weights into `out`, [count, inputs].
void dequantize_weights(const WeightMatrix& weights, int64_t first, int64_t count, void* out,
                        const Stream& stream);

}  // namespace engram::cuda
