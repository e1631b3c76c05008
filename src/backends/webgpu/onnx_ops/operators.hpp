#pragma once

#include "backends/webgpu/commands.hpp"
#include "onnx_ops/kernels.hpp"

namespace engram::webgpu {

/// A call's sequences, with their offsets checked on the device.
class CheckedSpans {
 public:
  CheckedSpans(Commands& commands, const Spans& spans, const OperatorRun& run);

  /// A kernel that includes onnx_ops/spans, with that part of its arguments.
  Dispatch kernel(std::string_view name, std::initializer_list<Choice> choices = {}) const;

 private:
  Commands& commands_;
  const Spans& spans_;
  Address flag_;
};

/// Each operator is in a file of its own.
class WebGpuOperators final : public OperatorKernels {
 public:
  explicit WebGpuOperators(Device& device) : device_(device) {}

  void hash(const HashOp& op, const OperatorRun& run) const override;
  void gate(const GateOp& op, const OperatorRun& run) const override;
  void gather(const GatherOp& op, const OperatorRun& run) const override;
  void conv(const ConvOp& op, const OperatorRun& run) const override;

 private:
  Device& device_;
};

}  // namespace engram::webgpu
