#include "backends/reference/reference.hpp"

#include "backends/host/host_backend.hpp"
#include "backends/reference/mixer.hpp"
#include "backends/reference/onnx_ops.hpp"

namespace engram {
namespace {

class ReferenceBackend final : public HostBackend {
 public:
  std::string name() const override { return "reference"; }

  std::unique_ptr<DeviceLayer> new_layer(const MixerSetup& setup) override {
    return reference::new_layer(setup);
  }

  std::unique_ptr<Operators> new_operators() override { return reference::new_operators(); }
};

}  // namespace

std::shared_ptr<Backend> make_reference_backend() { return std::make_shared<ReferenceBackend>(); }

}  // namespace engram
