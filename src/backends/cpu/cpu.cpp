#include "backends/cpu/cpu.hpp"

#include "backends/cpu/mixer/mixer.hpp"
#include "backends/cpu/onnx_ops/operators.hpp"
#include "backends/host/host_backend.hpp"

namespace engram {
namespace {

class CpuBackend final : public HostBackend {
 public:
  explicit CpuBackend(cpu::Isa isa) : isa_(isa) {}

  std::string name() const override { return "cpu"; }

  std::unique_ptr<DeviceLayer> new_layer(const MixerSetup& setup) override {
    return cpu::new_layer(isa_, setup);
  }

  std::unique_ptr<Operators> new_operators() override {
    return std::make_unique<cpu::CpuOperators>(isa_);
  }

 private:
  cpu::Isa isa_;
};

}  // namespace

std::shared_ptr<Backend> make_cpu_backend(cpu::Isa isa) {
  return std::make_shared<CpuBackend>(isa);
}

}  // namespace engram
