// The vectorised, threaded backend for x86-64 and Arm64.
#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "mixer/kernels.hpp"

namespace engram {

/// `isa` is no higher than cpu::machine_isa().
std::shared_ptr<Backend> make_cpu_backend(cpu::Isa isa = cpu::default_isa());

}  // namespace engram
