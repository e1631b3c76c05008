// The keys and the value of each token. The weights are held once, in the layer's dtype or as FP8:
//
//   tokens  layer's dtype   FP8
//   few     stream_weights  stream_weights
//   more    cuBLASLt        widen_weights, on Hopper
//   many    cuBLASLt        expand_weights and cuBLASLt, by panels
//
// Where the caller chose speed and the table is FP8 too, all but few tokens take cuBLASLt in FP8.
#pragma once

#include "backends/cuda/common/warming.hpp"
#include "backends/cuda/projection/kernels.hpp"
#include "backends/cuda/projection/matmul.hpp"

namespace engram::cuda {

struct ProjectionInput {
  const void* rows;  // [tokens, inputs], aligned to 256 bytes
  int64_t tokens;
  DType dtype;      // the layer's, or kE4M3 if takes_fp8()
  float scale = 1;  // of kE4M3 rows
};

/// Any thread may use it.
class Projection {
 public:
  Projection(Device& device, const LayerSetup& setup);

  bool takes_fp8(int64_t tokens) const { return multiplies_fp8_ && !is_streamed(tokens); }

  /// Enough for any call of up to this many tokens.
  int64_t scratch_bytes(int64_t tokens) const;

  /// Empty where it would not pay.
  Warming warming(int64_t tokens) const;

  /// out: [tokens, outputs]. It and the scratch are aligned to 256 bytes.
  void run(const ProjectionInput& input, uint8_t* out, uint8_t* scratch, MatmulPlans& plans,
           const Stream& stream) const;

 private:
  bool is_streamed(int64_t tokens) const;
  bool is_widened(int64_t tokens) const;
  int64_t panel_rows() const;

  MatmulHandle handle_;
  Buffer data_;
  Buffer scales_;
  Buffer bias_;
  WeightMatrix matrix_;
  float tensor_scale_ = 1;  // what every scale is, if multiplies_fp8_
  bool multiplies_fp8_ = false;
  bool widens_ = false;
};

}  // namespace engram::cuda
