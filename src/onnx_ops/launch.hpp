// What the runs of all operators share.
#pragma once

#include "device/lease.hpp"
#include "onnx_ops/kernels.hpp"
#include "onnx_ops/operators.hpp"

namespace engram {

struct OperatorInput {
  const char* name;
  const Tensor& tensor;
  int updated_by = -1;  // the output that a kernel can write over it
};

/// One call on its device. Nothing of the caller's changes before a kernel runs, or finish().
class OperatorLaunch {
 public:
  /// Checks the outputs, chooses the device and readies the outputs there.
  OperatorLaunch(std::initializer_list<OperatorInput> inputs, const OperatorCall& call);

  Backend& backend() const { return lease_.context().backend(); }
  Staging& staging() const { return lease_.staging(); }
  const OperatorKernels& kernels() const { return backend().operator_kernels(); }
  OperatorRun run(bool checks_values = false) const {
    return {lease_.scratch(), checks_values ? lease_.faults() : Address{}, queue()};
  }
  Queue queue() const { return lease_.queue(); }
  bool is_captured() const { return lease_.is_captured(); }

  // These three give what a kernel takes, which is absent if the array has no elements.
  Address input(std::string_view name, const Tensor& tensor) const;
  IntArray integers(std::string_view name, const Tensor& tensor) const;
  Address output(int index) const { return outputs_[index]; }

  /// `spans` with its offsets, which are checked if they are on the host.
  Spans with_offsets(Spans spans, const Tensor& offsets) const;

  void finish() const { lease_.finish(); }

 private:
  mutable Lease lease_;
  std::array<Address, kMaxResults> outputs_;
};

}  // namespace engram
