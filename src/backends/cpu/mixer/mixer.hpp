#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "backends/interface/backend.hpp"

namespace engram::cpu {

std::unique_ptr<DeviceLayer> new_layer(Isa isa, const MixerSetup& setup);

}  // namespace engram::cpu
