#include "backends/cuda/mixer/pass.hpp"

namespace engram::cuda {
namespace {

class CudaLayer final : public DeviceLayer {
 public:
  CudaLayer(Device& device, const MixerSetup& setup) : weights_(device, setup) {}

  std::unique_ptr<Pass> new_pass() override { return std::make_unique<CudaPass>(weights_); }

  Fault take_fault(Queue queue) override {
    Device& device = weights_.device;
    Fault fault;
    device.download(&fault, address_of(weights_.fault), sizeof(fault), queue);
    if (fault) {
      device.zero(address_of(weights_.fault), sizeof(fault), queue);
      device.wait(queue);  // the next call may come on any stream
    }
    release_ended_graphs();
    return fault;
  }

 private:
  Weights weights_;
};

}  // namespace

Weights::Weights(Device& on, const MixerSetup& setup)
    : device(on),
      layer(setup.constants),
      multipliers(device.constant(layer.hash.multipliers)),
      heads(device.constant(layer.heads)),
      token_map(device.constant(layer.hash.token_map)),
      gate_weight(device.constant(layer.gate_weight)),
      taps(device.constant(layer.taps)),
      fault(device.constant(std::vector<Fault>(1))),
      hash(layer.hash_params()),
      projection(device, setup) {
  hash.multipliers = static_cast<const int64_t*>(multipliers.get());
  hash.heads = static_cast<const HeadRange*>(heads.get());
  hash.token_map = static_cast<const int32_t*>(token_map.get());
}

std::unique_ptr<DeviceLayer> Device::new_layer(const MixerSetup& setup) {
  return std::make_unique<CudaLayer>(*this, setup);
}

}  // namespace engram::cuda
