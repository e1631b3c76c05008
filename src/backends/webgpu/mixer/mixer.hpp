#pragma once

#include "backends/webgpu/device.hpp"
#include "mixer/kernels.hpp"

namespace engram::webgpu {

/// `memory` is the device's.
std::unique_ptr<MixerKernels> new_mixer(Device& device, Memory& memory, const MixerSetup& setup);

}  // namespace engram::webgpu
