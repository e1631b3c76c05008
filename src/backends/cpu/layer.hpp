#pragma once

#include "backends/cpu/isa.hpp"
#include "backends/interface/backend.hpp"

namespace engram::cpu {

std::unique_ptr<DeviceLayer> new_layer(Isa isa, const LayerSetup& setup);

}  // namespace engram::cpu
