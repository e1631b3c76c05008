#include "backends/reference/reference.hpp"

#include "backends/host/host_backend.hpp"
#include "backends/reference/mixer.hpp"
#include "backends/reference/onnx_ops.hpp"
#include "backends/reference/table.hpp"

namespace engram {
namespace {

class ReferenceBackend final : public HostBackend {
 public:
  std::string name() const override { return "reference"; }

  std::unique_ptr<MixerKernels> new_mixer_kernels(const MixerSetup& setup) override {
    return reference::new_mixer(setup);
  }
  const TableKernels& table_kernels() override { return table_; }
  const OperatorKernels& operator_kernels() override { return reference::operator_kernels(); }

 private:
  reference::ReferenceTable table_;
};

}  // namespace

std::shared_ptr<Backend> make_reference_backend() { return std::make_shared<ReferenceBackend>(); }

}  // namespace engram
