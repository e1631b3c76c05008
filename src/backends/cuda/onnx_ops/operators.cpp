#include "backends/cuda/device.hpp"
#include "backends/cuda/onnx_ops/kernels.hpp"
#include "onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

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
    const Checked<ConvOp> args{op, verdict(op.spans, run, scope.stream())};
    if (conv_output_and_state_by_steps(args, scope.stream())) return;
    if (op.spans.tokens > 0 && !conv_output_by_packs(args, scope.stream()) &&
        !conv_output_by_rows(args, scope.stream())) {
      conv_output(args, scope.stream());
    }
    if (op.present || op.state_update) conv_state(args, scope.stream());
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
