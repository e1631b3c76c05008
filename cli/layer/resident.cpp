#include "layer/resident.hpp"

#include <dlfcn.h>

#include "formats/refuse.hpp"

namespace engram::cli {
namespace {

/// Calls the CUDA driver. Its addresses are as wide as pointers, and its results are 0 for success.
template <class... Args>
int try_driver(const char* name, Args... args) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  auto* const function = reinterpret_cast<int (*)(Args...)>(dlsym(library, name));
  return function == nullptr ? -1 : function(args...);
}

template <class... Args>
void driver(const char* name, Args... args) {
  if (const int error = try_driver(name, args...)) refuse("{}: CUDA error {}", name, error);
}

/// Makes the context that the layer uses current, for the rest of the command.
void use_device(int index) {
  int device = 0;
  void* context = nullptr;
  driver("cuDeviceGet", &device, index);
  driver("cuDevicePrimaryCtxRetain", &context, device);
  driver("cuCtxSetCurrent", context);
}

}  // namespace

bool has_cuda_driver() { return try_driver("cuInit", 0) == 0; }

Resident::Resident(const Layer& layer, Array array)
    : host_(std::move(array)), device_index_(layer.info().device_index) {
  if (layer.info().memory != ENGRAM_MEMORY_CUDA || host_.bytes.empty()) return;
  use_device(device_index_);
  void* address = nullptr;
  driver("cuMemAlloc_v2", &address, host_.bytes.size());
  device_.reset(address, [](void* held) { try_driver("cuMemFree_v2", held); });
  assign(host_);
}

Tensor Resident::tensor() const {
  if (device_) return {device_.get(), host_.dtype, host_.shape, ENGRAM_MEMORY_CUDA, device_index_};
  return {host_.bytes.data(), host_.dtype, host_.shape};
}

Array& Resident::fetch() {
  if (device_) driver("cuMemcpyDtoH_v2", host_.bytes.data(), device_.get(), host_.bytes.size());
  return host_;
}

void Resident::assign(const Array& array) {
  if (!device_) {
    host_.bytes = array.bytes;
    return;
  }
  driver("cuMemcpyHtoD_v2", device_.get(), array.bytes.data(), array.bytes.size());
  driver("cuCtxSynchronize");  // a small copy may return before it has arrived
}

}  // namespace engram::cli
