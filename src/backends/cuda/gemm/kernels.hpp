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

  ENGRAM_HD const float* scales_of(int64_t output) const {
    return scales + output / kScaleRows * (inputs / kScaleColumns);
  }
};

/// The GEMM's activations: each token's table rows, side by side.
struct ProjectionInput {
  const void* rows;  // [tokens, inputs], aligned to 256 bytes
  int64_t tokens;
  DType dtype;  // the layer's, or kE4M3; see Projection::fp8_rows()
  // kE4M3 rows have one scale, or one for each token.
  float scale = 1;
  const float* scales = nullptr;
};

/// For a GEMM that does not store the keys, but sums each tile of them against the hidden state
/// while it is in registers. That spares DRAM both writing and reading them. The value is stored
/// in its usual place.
struct GateSumming {
  const void* hidden;   // [tokens, streams, width], aligned to 16 bytes
  const float* weight;  // [streams, width]
  int32_t streams;
  int32_t width;  // a multiple of 8
  // [streams + 1, tiles, tokens]: a key's squares, the query's, and their weighted products; or in
  // the first place the value's squares.
  float4* sums;

  /// The most tiles that there can be for a stream.
  static int64_t most_tiles(int64_t width) { return ceil_div(width, 200); }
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

/// Rows and weights of one type, 16-bit or FP8. The scales of FP8 weights must not change along a
/// row.
bool supports_sm90_gemm(const WeightMatrix& weights, Target target);
void sm90_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
               const Stream& stream);

/// For 16-bit operands and more than 128 tokens. Returns the number of tiles for a stream.
int sm90_gemm(const WeightMatrix& weights, const ProjectionInput& input, const GateSumming& gates,
              void* out, const Stream& stream);

/// 16-bit rows, and FP8 weights.
bool supports_sm90_fp8_weight_gemm(const WeightMatrix& weights, Target target);
void sm90_fp8_weight_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
                          const Stream& stream);

/// out: [outputs, inputs] of the weights' dtype.
void dequantize_weights(const WeightMatrix& weights, void* out, const Stream& stream);

}  // namespace engram::cuda
