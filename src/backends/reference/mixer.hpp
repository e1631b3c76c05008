#pragma once

#include "mixer/kernels.hpp"

namespace engram::reference {

std::unique_ptr<MixerKernels> new_mixer(const MixerSetup& setup);

}  // namespace engram::reference
