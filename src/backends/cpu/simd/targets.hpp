// Which of Highway's targets are compiled, and the choice among them. Comes before any Highway
// header.
#pragma once

#include "backends/cpu/simd/isa.hpp"

// What is left is AVX3, AVX2 and the architecture's baseline. Lower bits are better targets: the
// first term is the refinements of AVX3, and the second all of Arm's above NEON. Those have vectors
// of no fixed size, which the kernels could not keep in arrays.
#define HWY_DISABLED_TARGETS \
  ((HWY_AVX3 - 1) | (HWY_NEON - (2LL << HWY_HIGHEST_TARGET_BIT_X86)) | HWY_SSE4 | HWY_SSSE3)

#ifndef __x86_64__
#define HWY_COMPILE_ONLY_STATIC
#endif

// A function's version for an Isa. Highway's own dispatch has one choice for the whole process,
// which it shares with every other library that uses it.
#define ENGRAM_FOR_ISA(isa, name)                               \
  (::engram::cpu::choose<decltype(&HWY_STATIC_DISPATCH(name))>( \
      isa, &HWY_STATIC_DISPATCH(name), HWY_CHOOSE_AVX2(name), HWY_CHOOSE_AVX3(name)))

namespace engram::cpu {

template <class Function>
Function choose(Isa isa, Function baseline, Function avx2, Function avx512) {
  if (isa >= Isa::kAvx512 && avx512 != nullptr) return avx512;
  return isa >= Isa::kAvx2 && avx2 != nullptr ? avx2 : baseline;
}

}  // namespace engram::cpu
