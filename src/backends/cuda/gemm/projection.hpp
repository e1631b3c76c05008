// The GEMM that makes each token's keys and value, and the choice of its kernel:
//
//   tokens  operands of one type                    16-bit rows and FP8 weights
//   few     sm90_gemm, or gemv                      gemv
//   more    sm90_gemm, or cuBLASLt                  sm90_fp8_weight_gemm, or as for many
//   many    sm90_gemm summing gates, or cuBLASLt    as on the left, with widened weights
//
// The first of two is for Hopper. Both operands are FP8 in two cases:
//
//   - With projection="fp8", and a table of FP8 with one scale.
//   - On Hopper, with folded weights and rows; see description/folded_weights.hpp. That is always
//     sm90_gemm.
//
// The weights are held once, in the layer's dtype or as FP8, until a call needs them widened. That
// copy is then kept: for many tokens, widening them in each call, whether in memory or in
// registers, loses up to a fifth to a plain GEMM.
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

  /// Whether FP8 rows with a scale for each token are taken.
  bool takes_folded_rows() const { return takes_folded_rows_; }

  /// Whether the kernel needs nearly all of a multiprocessor's shared memory; see pipeline.cuh.
  bool uses_tma_pipeline(const ProjectionInput& input) const;

  /// Whether no call of this size goes to cuBLASLt, whatever its rows' type.
  bool has_own_kernel(int64_t tokens) const { return scratch_bytes(tokens) == 0; }

  /// Enough for any call of up to this many tokens.
  int64_t scratch_bytes(int64_t tokens) const;

  /// Widens the weights now, if this many rows in the layer's dtype would need that.
  void reserve(int64_t tokens) const { weights_for({nullptr, tokens, matrix_.dtype}); }

  /// The weights that the fetch kernel should prefetch into L2. Empty where that would not pay.
  L2Prefetch warming(const ProjectionInput& input) const;

  /// out: [tokens, outputs]. It and the scratch are aligned to 256 bytes. Returns whether the
  /// last launch is a kernel of ours, which has awaited all before it.
  bool run(const ProjectionInput& input, uint8_t* out, uint8_t* scratch,
           const Stream& stream) const;

  /// Whether run_summing() is the faster way for some call of up to this many tokens.
  bool may_sum_gates(int64_t tokens) const;

  /// Whether it is for this call.
  bool sums_gates(const ProjectionInput& input) const;

  /// Returns the number of tiles for a stream.
  int run_summing(const ProjectionInput& input, const GateSumming& gates, uint8_t* out,
                  const Stream& stream) const;

 private:
  enum class Kernel : uint8_t { kSm90Gemm, kGemv, kSm90Fp8WeightGemm, kCublasLt };

  bool widens(const ProjectionInput& input) const;
  Kernel choose_kernel(const ProjectionInput& input) const;
  WeightMatrix weights_for(const ProjectionInput& input) const;

  Device& device_;
  Target target_;
  MatmulHandle handle_;
  mutable MatmulPlans plans_;
  Buffer data_;
  Buffer scales_;
  Buffer bias_;
  WeightMatrix matrix_;
  float tensor_scale_ = 1;  // what every scale is, if multiplies_fp8_
  bool multiplies_fp8_ = false;
  bool takes_folded_rows_ = false;

  mutable std::mutex widening_;
  mutable Buffer widened_;  // under that lock
};

}  // namespace engram::cuda
