// What ONNX Runtime gets when it registers the library as a provider.
#include <span>

#include "checker.hpp"
#include "engram/base.h"
#include "provider.hpp"

namespace engram::ort {
namespace {

struct Factory : EpFactory {
  const char* provider_name;
  std::unique_ptr<Inspector> (*make)(const SessionOptions*, const Logger*);
};

const Factory& of(const EpFactory* factory) { return *static_cast<const Factory*>(factory); }

Status* supported_devices(EpFactory* self, const HardwareDevice* const* hardware, size_t count,
                          EpDevice** devices, size_t capacity, size_t* found) {
  *found = 0;
  return guarded([&] {
    for (const HardwareDevice* device : std::span(hardware, count)) {
      if (*found > 0 || capacity == 0 || HardwareDevice_Type(device) != kCpu) continue;
      devices[0] = get<EpDevice*>(CreateEpDevice, self, device, nullptr, nullptr);
      *found = 1;
    }
  });
}

Status* create_ep(EpFactory* self, const HardwareDevice* const* /*hardware*/,
                  const KeyValuePairs* const* /*metadata*/, size_t /*count*/,
                  const SessionOptions* options, const Logger* logger, Ep** result) {
  return guarded([&] { *result = of(self).make(options, logger).release(); });
}

constexpr EpFactory kCallbacks{
    .name = [](const EpFactory* self) { return of(self).provider_name; },
    .vendor = [](const EpFactory*) { return "FlashEngram"; },
    .supported_devices = supported_devices,
    .create_ep = create_ep,
    .release_ep = [](EpFactory*, Ep* ep) { delete static_cast<Inspector*>(ep); },
    .vendor_id = [](const EpFactory*) { return uint32_t{0}; },
    .version_text = [](const EpFactory*) { return engram_version(); },
    .create_data_transfer = [](EpFactory*, void** transfer) -> Status* {
      *transfer = nullptr;  // all arrays are the host's
      return nullptr;
    },
    .is_stream_aware = [](const EpFactory*) { return false; }};

constinit Factory provider{kCallbacks, kProviderName, new_provider};
constinit Factory checker{kCallbacks, kCheckerName, new_checker};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): ONNX Runtime looks for these names
extern "C" __attribute__((visibility("default"))) Status* CreateEpFactories(
    const char* registered_name, const ApiBase* base, const Logger* /*logger*/,
    EpFactory** factories, size_t capacity, size_t* count) {
  if (Status* failure = connect(base)) return failure;
  *count = capacity > 0 ? 1 : 0;
  if (capacity > 0)
    factories[0] = std::string_view(registered_name) == kCheckerName ? &checker : &provider;
  return nullptr;
}

extern "C" __attribute__((visibility("default"))) Status* ReleaseEpFactory(EpFactory* /*self*/) {
  return nullptr;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace engram::ort
