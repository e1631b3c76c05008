#pragma once

#include "backends/interface/backend.hpp"

namespace engram::reference {

std::unique_ptr<DeviceLayer> new_layer(const LayerSetup& setup);

}  // namespace engram::reference
