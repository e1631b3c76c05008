#include <engram/webgpu.h>

#include "module.hpp"

namespace engram::python {
namespace {

void set_library(const nb::bytes& path) { check(engram_webgpu_set_library(path.c_str())); }

int32_t add_device(uintptr_t device) {
  int32_t index = 0;
  run([&] { return engram_webgpu_add_device(reinterpret_cast<WGPUDeviceImpl*>(device), &index); });
  return index;
}

}  // namespace

void bind_webgpu(nb::module_& module) {
  module.def("webgpu_set_library", &set_library);
  module.def("webgpu_add_device", &add_device);
}

}  // namespace engram::python
