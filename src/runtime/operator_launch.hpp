// What the runs of all operators share.
#pragma once

#include "runtime/operators.hpp"
#include "runtime/workspace.hpp"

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

  Backend& backend() const { return backend_; }
  Staging& staging() const { return work_->staging; }
  Operators& kernels() const;
  Queue queue() const { return work_.queue(); }
  bool is_captured() const { return work_.is_captured(); }

  // These three give what a kernel takes, which is absent if the array has no elements.
  Address input(std::string_view name, const Tensor& tensor) const;
  IntArray integers(std::string_view name, const Tensor& tensor) const;
  Address output(int index) const { return outputs_[index]; }

  /// `spans` with its offsets, which are checked if they are on the host.
  Spans with_offsets(Spans spans, const Tensor& offsets) const;

  void finish() const { staging().finish(queue()); }

 private:
  Backend& backend_;
  WorkspacePool::Lease work_;
  std::array<Address, kMaxResults> outputs_;
};

}  // namespace engram
