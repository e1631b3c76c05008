// The process's WebGPU devices: the library's own, and those that callers have added.
#include "backends/webgpu/device.hpp"
#include "backends/webgpu/webgpu.hpp"
#include "base/error.hpp"

namespace engram::webgpu {
namespace {

struct Registry {
  // Under brief_lock(). A forked child can start WebGPU only if its parent had no user of it.
  int users = 0;            // open devices, and threads that hold the mutex or wait for it
  uint32_t generation = 0;  // of the process that those are in

  std::mutex mutex;                       // for the rest
  std::vector<Device*> devices{nullptr};  // never freed: a driver may be gone by exit
  bool own_device_opens = false;          // a trial has shown it
};

/// Exclusive use of the registry. Throws in a child whose parent was using WebGPU at the fork.
class LockedRegistry {
 public:
  LockedRegistry() {
    {
      const auto lock = brief_lock();
      static auto* const only = new Registry;
      registry_ = only;
      if (registry_->users > 0) expect_same_process(registry_->generation);
      registry_->generation = fork_generation();
      ++registry_->users;
    }
    registry_->mutex.lock();
  }
  LockedRegistry(const LockedRegistry&) = delete;
  LockedRegistry& operator=(const LockedRegistry&) = delete;

  ~LockedRegistry() {
    registry_->mutex.unlock();
    const auto lock = brief_lock();
    --registry_->users;
  }

  Registry* operator->() const { return registry_; }

  /// The device stays open until the process ends.
  Device* keep(std::unique_ptr<Device> device) const {
    const auto lock = brief_lock();
    ++registry_->users;
    return device.release();
  }

 private:
  Registry* registry_ = nullptr;
};

/// The answer to a request, which wgpu-native gives before the call returns.
template <class Object>
struct Answer {
  Object object = nullptr;
  std::string message;

  template <class Status>
  static void keep(Status /*status*/, Object object, WGPUStringView message, void* to,
                   void* /*unused*/) {
    *static_cast<Answer*>(to) = {object, text_of(message)};
  }
};

Handle<WGPUAdapter> request_adapter() {
  WGPUInstanceExtras extras{.chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)},
                            .backends = WGPUInstanceBackend_Primary,  // OpenGL has too low limits
                            .flags = WGPUInstanceFlag_DiscardHalLabels};
  const WGPUInstanceDescriptor descriptor{&extras.chain};
  const Handle<WGPUInstance> instance(wgpu().CreateInstance(&descriptor), wgpu().InstanceRelease);
  const WGPURequestAdapterOptions options{.powerPreference = WGPUPowerPreference_HighPerformance};
  Answer<WGPUAdapter> answer;
  wgpu().InstanceRequestAdapter(
      instance.get(), &options,
      {nullptr, WGPUCallbackMode_AllowSpontaneous, Answer<WGPUAdapter>::keep, &answer});
  if (answer.object == nullptr) {
    fail(ENGRAM_ERROR_DEVICE,
         "device: 'webgpu' is missing: no adapter was found; install libvulkan1 and the GPU's "
         "Vulkan driver (mesa-vulkan-drivers has AMD's, Intel's and one for the CPU)");
  }
  return {answer.object, wgpu().AdapterRelease};
}

bool is_discrete(WGPUAdapter adapter) {
  WGPUAdapterInfo info{};
  wgpu().AdapterGetInfo(adapter, &info);
  const bool discrete = info.adapterType == WGPUAdapterType_DiscreteGPU;
  wgpu().AdapterInfoFreeMembers(info);
  return discrete;
}

std::unique_ptr<Device> open_device() {
  const Handle<WGPUAdapter> adapter = request_adapter();
  WGPULimits limits{};
  wgpu().AdapterGetLimits(adapter.get(), &limits);
  WGPUDeviceDescriptor descriptor{.label = view_of("FlashEngram"), .requiredLimits = &limits};
  // Without these two wgpu-native aborts. Scopes catch our errors, a lost device among them.
  descriptor.deviceLostCallbackInfo = {
      .mode = WGPUCallbackMode_AllowSpontaneous,
      .callback = [](const WGPUDevice*, WGPUDeviceLostReason, WGPUStringView, void*, void*) {}};
  descriptor.uncapturedErrorCallbackInfo = {
      .callback = [](const WGPUDevice*, WGPUErrorType, WGPUStringView, void*, void*) {}};
  Answer<WGPUDevice> answer;
  wgpu().AdapterRequestDevice(
      adapter.get(), &descriptor,
      {nullptr, WGPUCallbackMode_AllowSpontaneous, Answer<WGPUDevice>::keep, &answer});
  if (answer.object == nullptr) {
    fail(ENGRAM_ERROR_DEVICE, "device: 'webgpu' could not be opened: {}", answer.message);
  }
  const Handle<WGPUDevice> device(answer.object, wgpu().DeviceRelease);
  return std::make_unique<Device>(device.get(), 0, is_discrete(adapter.get()));
}

/// Only an attempt tells whether the library's own device can be opened, and whether a device has
/// been lost. The trial device is closed again with its Vulkan instance, which ends the driver's
/// threads, so that listing the devices does not take WebGPU from forked children.
bool is_usable(int32_t index) {
  try {
    {
      const LockedRegistry registry;
      if (registry->devices[index] == nullptr) {
        if (!registry->own_device_opens) registry->own_device_opens = open_device() != nullptr;
        return registry->own_device_opens;
      }
    }
    return device_at(index).allocate(1) != nullptr;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Device& device_at(int32_t index) {
  const LockedRegistry registry;
  std::vector<Device*>& devices = registry->devices;
  if (index < 0 || index >= std::ssize(devices)) {
    fail(ENGRAM_ERROR_DEVICE, "device: 'webgpu:{}' is missing: {} WebGPU devices were added", index,
         devices.size() - 1);
  }
  if (devices[index] == nullptr) devices[index] = registry.keep(open_device());
  return *devices[index];
}

void* device_handle(int32_t index) { return device_at(index).handle(); }

int32_t add_device(void* device) {
  const LockedRegistry registry;
  std::vector<Device*>& devices = registry->devices;
  const auto count = static_cast<int32_t>(devices.size());
  for (int32_t index = 0; index < count; ++index) {
    if (devices[index] != nullptr && devices[index]->handle() == device) return index;
  }
  devices.push_back(
      registry.keep(std::make_unique<Device>(static_cast<WGPUDevice>(device), count, false)));
  return count;
}

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  try {
    const int64_t count = std::ssize(LockedRegistry()->devices);
    for (int32_t index = 0; index < count; ++index) {
      if (is_usable(index)) names.push_back(Place{ENGRAM_MEMORY_WEBGPU, index}.text());
    }
  } catch (const Error&) {
    // A child that was forked while WebGPU was in use has none.
  }
  return names;
}

}  // namespace engram::webgpu
