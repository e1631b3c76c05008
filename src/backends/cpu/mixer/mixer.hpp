#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "mixer/kernels.hpp"

namespace engram::cpu {

std::unique_ptr<MixerKernels> new_mixer(Isa isa, const MixerSetup& setup);

}  // namespace engram::cpu
