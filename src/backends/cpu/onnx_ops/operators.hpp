#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "onnx_ops/kernels.hpp"

namespace engram::cpu {

/// Each method is in a file of its own.
class CpuOperators final : public OperatorKernels {
 public:
  explicit CpuOperators(Isa isa) : isa_(isa) {}

  void hash(const HashOp& op, const OperatorRun& run) const override;
  void gate(const GateOp& op, const OperatorRun& run) const override;
  void gather(const GatherOp& op, const OperatorRun& run) const override;
  void conv(const ConvOp& op, const OperatorRun& run) const override;

 private:
  Isa isa_;
};

}  // namespace engram::cpu
