#include "backends/cuda/device.hpp"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

class CudaOperators final : public Operators {
 public:
  explicit CudaOperators(Device& device) : device_(device) {}

  void hash(const HashOp& op, Queue queue) override {
    const Device::Scope scope(device_, queue);
    ngram_hash({op, verdict(op.spans, scope.stream())}, scope.stream());
  }

  void gate(const GateOp& op, Queue queue) override {
    const Device::Scope scope(device_, queue);
    gate_values(op, scope.stream());
  }

  void gather(const GatherOp& op, Queue queue) override {
    const Device::Scope scope(device_, queue);
    if (!gather_rows(op, scope.stream())) gather_elements(op, scope.stream());
  }

  void conv(const ConvOp& op, Queue queue) override {
    const Device::Scope scope(device_, queue);
    const Checked<ConvOp> args{op, verdict(op.spans, scope.stream())};
    if (conv_output_and_state_by_steps(args, scope.stream())) return;
    if (op.spans.tokens > 0 && !conv_output_by_packs(args, scope.stream()) &&
        !conv_output_by_rows(args, scope.stream())) {
      conv_output(args, scope.stream());
    }
    if (op.present || op.state_update) conv_state(args, scope.stream());
  }

 private:
  const int32_t* verdict(const Spans& spans, const Stream& stream) {
    if (!spans.offsets) return nullptr;
    auto* good = verdict_.reserve(device_, sizeof(int32_t)).as<int32_t>();
    check_offsets(spans, good, stream);
    return good;
  }

  Device& device_;
  Scratch verdict_;
};

}  // namespace

std::unique_ptr<Operators> Device::new_operators() {
  return std::make_unique<CudaOperators>(*this);
}

}  // namespace engram::cuda
