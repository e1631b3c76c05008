#pragma once

#include "backends/interface/backend.hpp"
#include "backends/webgpu/device.hpp"

namespace engram::webgpu {

/// `memory` is the device's.
std::unique_ptr<DeviceLayer> make_layer(Device& device, Memory& memory, const MixerSetup& setup);

}  // namespace engram::webgpu
