// The process's WebGPU devices: the library's own, and those that callers have added.
#include "backends/webgpu/device.hpp"
#include "backends/webgpu/webgpu.hpp"
#include "base/error.hpp"

namespace engram::webgpu {
namespace {

struct Registry {
  const uint32_t generation = fork_generation();
  std::mutex mutex;
  std::vector<Device*> devices{nullptr};  // never freed: a driver may be gone by exit
};

struct LockedRegistry {
  std::unique_lock<std::mutex> lock;
  std::vector<Device*>& devices;
};

LockedRegistry lock_registry() {
  static auto* const registry = new Registry;
  expect_same_process(registry->generation);
  return {std::unique_lock(registry->mutex), registry->devices};
}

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

Device* open_device() {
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
  return new Device(device.get(), 0, is_discrete(adapter.get()));
}

/// Only an attempt tells whether a device can be opened, and whether it has been lost since.
bool is_usable(int32_t index) {
  try {
    return device_at(index).allocate(1) != nullptr;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Device& device_at(int32_t index) {
  const auto [lock, devices] = lock_registry();
  if (index < 0 || index >= std::ssize(devices)) {
    fail(ENGRAM_ERROR_DEVICE, "device: 'webgpu:{}' is missing: {} WebGPU devices were added", index,
         devices.size() - 1);
  }
  if (devices[index] == nullptr) devices[index] = open_device();
  return *devices[index];
}

void* device_handle(int32_t index) { return device_at(index).handle(); }

int32_t add_device(void* device) {
  const auto [lock, devices] = lock_registry();
  const auto count = static_cast<int32_t>(devices.size());
  for (int32_t index = 0; index < count; ++index) {
    if (devices[index] != nullptr && devices[index]->handle() == device) return index;
  }
  devices.push_back(new Device(static_cast<WGPUDevice>(device), count, false));
  return count;
}

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  try {
    const int64_t count = std::ssize(lock_registry().devices);
    for (int32_t index = 0; index < count; ++index) {
      if (is_usable(index)) names.push_back(device_at(index).place().text());
    }
  } catch (const Error&) {
    // A forked child has none.
  }
  return names;
}

}  // namespace engram::webgpu
