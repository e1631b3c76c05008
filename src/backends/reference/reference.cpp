#include "backends/reference/reference.hpp"

#include "backends/host/host_backend.hpp"
#include "backends/reference/layer.hpp"

namespace engram {
namespace {

class ReferenceBackend final : public HostBackend {
 public:
  std::string name() const override { return "reference"; }

  std::unique_ptr<DeviceLayer> new_layer(const LayerSetup& setup) override {
    return reference::new_layer(setup);
  }
};

}  // namespace

std::shared_ptr<Backend> make_reference_backend() { return std::make_shared<ReferenceBackend>(); }

}  // namespace engram
