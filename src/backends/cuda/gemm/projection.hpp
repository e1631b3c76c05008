// The GEMM that makes each token's keys and value, and the choice of its kernel. The weights are
// held once, in the layer's dtype or as FP8:
//
//   tokens  weights in the layer's dtype   FP8 weights
//   few     sm90_gemm, or gemv             gemv
//   more    sm90_gemm, or cuBLASLt         sm90_fp8_weight_gemm, or as for many
//   many    cuBLASLt                       dequantize_weights and cuBLASLt, by panels
//
// The first of two is for Hopper. With projection="fp8" and an FP8 table, both operands are FP8,
// and the first column applies.
#pragma once

#include "backends/cuda/common/warming.hpp"
#include "backends/cuda/gemm/cublaslt.hpp"
#include "backends/cuda/gemm/kernels.hpp"

namespace engram::cuda {

/// A mixer's projection on one device. Any thread may use it.
class Projection {
 public:
  Projection(Device& device, const MixerSetup& setup);

  /// Whether FP8 rows with one scale should be passed as they are, for an FP8 GEMM.
  bool takes_fp8(int64_t tokens) const;

  /// Whether the kernel needs nearly all of a multiprocessor's shared memory; see pipeline.cuh.
  bool uses_tma_pipeline(const ProjectionInput& input) const;

  /// Whether no call of this size goes to cuBLASLt, whatever its rows' type.
  bool has_own_kernel(int64_t tokens) const { return scratch_bytes(tokens) == 0; }

  /// Enough for any call of up to this many tokens.
  int64_t scratch_bytes(int64_t tokens) const;

  /// The weights that the fetch kernel should prefetch into L2. Empty where that would not pay.
  L2Prefetch warming(const ProjectionInput& input) const;

  /// out: [tokens, outputs]. It and the scratch are aligned to 256 bytes. Returns whether the
  /// last launch is a kernel of ours, which has awaited all before it.
  bool run(ProjectionInput input, uint8_t* out, uint8_t* scratch, MatmulPlans& plans,
           const Stream& stream) const;

 private:
  enum class Kernel : uint8_t { kSm90Gemm, kGemv, kSm90Fp8WeightGemm, kCublasLt };

  Kernel choose_kernel(const ProjectionInput& input) const;
  void run_cublaslt(const ProjectionInput& input, uint8_t* out, uint8_t* scratch,
                    MatmulPlans& plans, const Stream& stream) const;
  int64_t panel_rows() const;

  MatmulHandle handle_;
  Buffer data_;
  Buffer scales_;
  Buffer bias_;
  WeightMatrix matrix_;
  float tensor_scale_ = 1;  // what every scale is, if multiplies_fp8_
  bool multiplies_fp8_ = false;
  Target target_;
};

}  // namespace engram::cuda
