// The WebGPU backend. Device 0 is the library's own; callers' devices follow it.
#pragma once

#include <string>
#include <vector>

#include "mixer/kernels.hpp"

namespace engram::webgpu {

/// "webgpu" if there is an adapter, and "webgpu:N" for each device that was added.
/// It leaves no device open that was not, so a child that is forked afterwards can open its own.
std::vector<std::string> device_names();

std::shared_ptr<Backend> make_backend(int32_t index);

// See engram/webgpu.h. A device is a WGPUDevice.
void set_library(const std::string& path);
int32_t add_device(void* device);
void* device_handle(int32_t index);

}  // namespace engram::webgpu
