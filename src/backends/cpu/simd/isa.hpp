// The instruction sets that have kernels. Each includes those before it.
#pragma once

namespace engram::cpu {

enum class Isa {
  kBaseline,  // what every machine of the architecture has: NEON on Arm64
  kAvx2,
  kAvx512,
  kAvx512Bf16,
  kAmx,
};

const char* name_of(Isa isa);

/// The highest that the processor has and the system lets this process use.
Isa machine_isa();

/// The machine's, or the lower one that the variable ENGRAM_MAX_CPU_ISA names.
Isa default_isa();

}  // namespace engram::cpu
