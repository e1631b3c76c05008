#include "backends/cuda/device.hpp"
#include "backends/cuda/onnx_ops/kernels.hpp"
#include "onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

void launch_conv(const Checked<ConvOp>& op, const Stream& stream) {
  if (conv_output_and_state_in_registers(op, stream) ||
      conv_output_and_state_by_steps(op, stream)) {
    return;
  }
  const bool has_state = op.present || op.state_update;
  // A present that replaces the past has to wait for all the blocks that read it.
  const bool at_once = has_state && !(op.past && op.past.as<void>() == op.present.as<void>());
  if (op.spans.tokens > 0) {
    if (conv_output_by_packs(op, at_once, stream) ||
        conv_output_by_row_packs(op, at_once, stream)) {
      if (at_once) return;
    } else if (!conv_output_by_rows(op, stream)) {
      conv_output(op, stream);
    }
  }
  if (has_state) conv_state(op, stream);
}

class CudaOperators final : public OperatorKernels {
 public:
  explicit CudaOperators(Device& device) : device_(device) {}

  void hash(const HashOp& op, const OperatorRun& run) const override {
    const Device::Scope scope(device_, run.queue);
    ngram_hash({op, verdict(op.spans, run, scope.stream())}, run.faults.as<FaultRecord>(),
               scope.stream());
  }

  void gate(const GateOp& op, const OperatorRun& run) const override {
    const Device::Scope scope(device_, run.queue);
    gate_values(op, scope.stream());
  }

  void gather(const GatherOp& op, const OperatorRun& run) const override {
    const Device::Scope scope(device_, run.queue);
    if (!gather_rows(op, scope.stream())) gather_elements(op, scope.stream());
  }

  void conv(const ConvOp& op, const OperatorRun& run) const override {
    const Device::Scope scope(device_, run.queue);
    launch_conv({op, verdict(op.spans, run, scope.stream())}, scope.stream());
  }

 private:
  static const int32_t* verdict(const Spans& spans, const OperatorRun& run, const Stream& stream) {
    if (!spans.offsets) return nullptr;
    auto* good = run.scratch.device_array<int32_t>(1);
    check_offsets(spans, good, run.faults.as<FaultRecord>(), stream);
    return good;
  }

  Device& device_;
};

}  // namespace

std::shared_ptr<const OperatorKernels> new_operator_kernels(Device& device) {
  return std::make_shared<CudaOperators>(device);
}

}  // namespace engram::cuda
