#include "backends/cpu/cpu.hpp"

#include "backends/cpu/mixer/mixer.hpp"
#include "backends/cpu/onnx_ops/operators.hpp"
#include "backends/cpu/table/fetch.hpp"
#include "backends/host/host_backend.hpp"

namespace engram {
namespace {

class CpuBackend final : public HostBackend {
 public:
  explicit CpuBackend(cpu::Isa isa) : isa_(isa), table_(isa), operators_(isa) {}

  std::string name() const override { return "cpu"; }

  std::unique_ptr<MixerKernels> new_mixer_kernels(const MixerSetup& setup) override {
    return cpu::new_mixer(isa_, setup);
  }
  const TableKernels& table_kernels() override { return table_; }
  const OperatorKernels& operator_kernels() override { return operators_; }

 private:
  cpu::Isa isa_;
  cpu::CpuTable table_;
  cpu::CpuOperators operators_;
};

}  // namespace

std::shared_ptr<Backend> make_cpu_backend(cpu::Isa isa) {
  return std::make_shared<CpuBackend>(isa);
}

}  // namespace engram
