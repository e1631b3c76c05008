// Loads and stores in forms that the compiler would not choose by itself.
#pragma once

#include <cstdint>

namespace engram::cuda {

/// The 32-bit address by which PTX names a place in shared memory.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint16_t ld_shared_u16(uint32_t address) {
  uint16_t value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(value) : "r"(address));
  return value;
}

/// Stores if index < count, as one predicated instruction and never as a branch.
__device__ __forceinline__ void st_global_if_less(void* to, uint32_t value, int32_t index,
                                                  int32_t count) {
  asm volatile("{ .reg .pred p; setp.gt.s32 p, %2, %3; @p st.global.b32 [%0], %1; }" ::"l"(to),
               "r"(value), "r"(count), "r"(index));
}

}  // namespace engram::cuda
