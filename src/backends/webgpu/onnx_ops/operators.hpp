#pragma once

#include "backends/webgpu/commands.hpp"
#include "onnx_ops/kernels.hpp"

namespace engram::webgpu {

/// A call's sequences, with their offsets checked on the device.
class CheckedSpans {
 public:
  /// `flag` is a word of scratch.
  CheckedSpans(Commands& commands, const Spans& spans, Address flag);

  /// A kernel that includes onnx_ops/spans, with that part of its arguments.
  Dispatch kernel(std::string_view name, std::initializer_list<Choice> choices = {}) const;

 private:
  Commands& commands_;
  const Spans& spans_;
  Address flag_;
};

/// Each operator is in a file of its own.
class WebGpuOperators final : public Operators {
 public:
  WebGpuOperators(Device& device, Memory& memory) : device_(device), memory_(memory) {}

  void hash(const HashOp& op, Queue queue) override;
  void gate(const GateOp& op, Queue queue) override;
  void gather(const GatherOp& op, Queue queue) override;
  void conv(const ConvOp& op, Queue queue) override;

 private:
  Address flag() { return flag_.reserve(memory_, sizeof(uint32_t)); }

  Device& device_;
  Memory& memory_;
  Scratch flag_;
  Scratch hash_constants_;
};

}  // namespace engram::webgpu
