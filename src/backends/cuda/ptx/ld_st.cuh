// Loads and stores in forms that the compiler would not choose by itself.
#pragma once

#include <cstdint>

namespace engram::cuda {

/// The 32-bit address by which PTX names a place in shared memory.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The same address in global memory. The compiler then reaches its neighbours by constant offsets,
/// where in a loop it would keep a register pair for each.
template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

__device__ __forceinline__ uint16_t ld_shared_u16(uint32_t address) {
  uint16_t value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(value) : "r"(address));
  return value;
}

/// 16 bytes that the kernel reads once, past L1; or zeros. Predicated, and never a branch.
__device__ __forceinline__ void ld_global_if(bool loads, const void* from, uint32_t (&words)[4]) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.v4.b32 {%0,%1,%2,%3}, "
      "[%4]; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(from), "r"(uint32_t{loads}));
}

/// Stores if `stores`, as one predicated instruction and never as a branch.
__device__ __forceinline__ void st_global_if(bool stores, void* to, const uint32_t (&words)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%0], {%1,%2,%3,%4}; }" ::"l"(to),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(uint32_t{stores}));
}

}  // namespace engram::cuda
