// How the blocks of one step() tell each other how far they are, with a word for each token and
// stream. The fetch clears them.
//
// CUDA promises neither the order in which blocks start nor how many run at once, least of all
// beside another process. So a block's work follows from a ticket, which it draws once it runs, and
// it waits only for work with lower tickets. Those blocks run already, and the lowest waits for
// none.
#pragma once

#include "backends/cuda/mixer/kernels.hpp"

namespace engram::cuda {

/// By the whole block, after the fetch has ended. It is a barrier. The last ticket leaves the count
/// at zero.
__device__ __forceinline__ uint32_t draw_ticket(uint32_t* tickets) {
  __shared__ uint32_t ticket;
  if (threadIdx.x == 0) ticket = atomicInc(tickets, gridDim.x - 1);
  __syncthreads();
  return ticket;
}

enum class Progress : uint32_t {
  kNone,
  kGated,  // the scale is known
  kDone,   // and all that the token needs of its slot has arrived in registers
};

/// The scale travels in the same word, so no fence is needed.
__device__ __forceinline__ void set_mark(Mark* mark, Progress progress, float scale) {
  const Mark word = Mark{static_cast<uint32_t>(progress)} << 32 | __float_as_uint(scale);
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(mark), "l"(word) : "memory");
}

__device__ __forceinline__ const float* scale_in(const Mark* mark) {
  return reinterpret_cast<const float*>(mark);
}

/// Returns the scale.
__device__ __forceinline__ float await_mark(const Mark* mark, Progress progress) {
  Mark word;
  do {
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(mark) : "memory");
  } while (static_cast<Progress>(word >> 32) < progress);
  return __uint_as_float(static_cast<uint32_t>(word));
}

}  // namespace engram::cuda
