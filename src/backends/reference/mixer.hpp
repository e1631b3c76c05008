#pragma once

#include "backends/interface/backend.hpp"

namespace engram::reference {

std::unique_ptr<DeviceLayer> new_layer(const MixerSetup& setup);

}  // namespace engram::reference
