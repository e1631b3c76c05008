#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "backends/cpu/worker_scratch.hpp"
#include "onnx_ops/kernels.hpp"

namespace engram::cpu {

/// Each method is in the file op_<its name>.cpp.
class CpuOperators final : public Operators {
 public:
  explicit CpuOperators(Isa isa) : isa_(isa) {}

  void hash(const HashOp& op, Queue queue) override;
  void gate(const GateOp& op, Queue queue) override;
  void gather(const GatherOp& op, Queue queue) override;
  void conv(const ConvOp& op, Queue queue) override;

 private:
  Isa isa_;
  Scratch head_constants_;
  WorkerScratch<uint8_t> slabs_;
};

}  // namespace engram::cpu
