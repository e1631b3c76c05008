#include "engram/webgpu.h"

#include "backends/webgpu/webgpu.hpp"
#include "c_api/boundary.hpp"

using engram::guarded;
using engram::required;

engram_status engram_webgpu_set_library(const char* path) {
  return guarded([&] { engram::webgpu::set_library(&required("path", path)); });
}

engram_status engram_webgpu_add_device(WGPUDeviceImpl* device, int32_t* index) {
  return guarded([&] {
    int32_t& result = required("index", index);
    result = engram::webgpu::add_device(&required("device", device));
  });
}

engram_status engram_webgpu_get_device(int32_t index, WGPUDeviceImpl** device) {
  return guarded([&] {
    required("device", device) = static_cast<WGPUDeviceImpl*>(engram::webgpu::device_handle(index));
  });
}
