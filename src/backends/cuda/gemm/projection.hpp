// The keys and the value of each token. The weights are held once, in the layer's dtype or as FP8:
//
//   tokens  layer's dtype                       FP8
//   few     sm90_gemm, or gemv    gemv
//   more    sm90_gemm, or cuBLASLt          sm90_fp8_weight_gemm, or as for many
//   many    cuBLASLt                            dequantize_weights and cuBLASLt, by panels
//
// The first of two is for Hopper. Where the caller chose speed and the table is FP8 too, the
// product is in FP8, and goes the ways of the first column.
#pragma once

#include "backends/cuda/common/warming.hpp"
#include "backends/cuda/gemm/cublaslt.hpp"
#include "backends/cuda/gemm/kernels.hpp"

namespace engram::cuda {

/// Any thread may use it.
class Projection {
 public:
  Projection(Device& device, const MixerSetup& setup);

  bool takes_fp8(int64_t tokens) const;

  /// Whether its kernel is one of those in ring.cuh.
  bool uses_tma_pipeline(const ProjectionInput& input) const;

  /// Enough for any call of up to this many tokens.
  int64_t scratch_bytes(int64_t tokens) const;

  /// Empty where it would not pay.
  L2Prefetch warming(const ProjectionInput& input) const;

  /// out: [tokens, outputs]. It and the scratch are aligned to 256 bytes. Returns whether the
  /// last launch is a kernel of ours, which has awaited all before it.
  bool run(ProjectionInput input, uint8_t* out, uint8_t* scratch, MatmulPlans& plans,
           const Stream& stream) const;

 private:
  enum class Way : uint8_t { kStaged, kStreamed, kWidened, kLibrary };

  Way way_for(const ProjectionInput& input) const;
  void run_library(const ProjectionInput& input, uint8_t* out, uint8_t* scratch, MatmulPlans& plans,
                   const Stream& stream) const;
  int streamed_tokens(bool has_rival) const;
  int64_t panel_rows() const;

  MatmulHandle handle_;
  Buffer data_;
  Buffer scales_;
  Buffer bias_;
  WeightMatrix matrix_;
  float tensor_scale_ = 1;  // what every scale is, if multiplies_fp8_
  bool multiplies_fp8_ = false;
  bool widens_ = false;
  int staged_tokens_ = 0;
};

}  // namespace engram::cuda
