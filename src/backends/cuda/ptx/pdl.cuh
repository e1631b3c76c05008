// Programmatic dependent launch (PDL). From Hopper on, a kernel starts while the one before it in
// the stream still runs, which hides its launch and lets it load constants early.
//
// Every block of every kernel calls pdl_wait() before it ends, and only that lets the next kernel
// start. So before that call a kernel may read what was written two launches ago or earlier, but
// only past L1, which is not promised to have dropped older bytes. It may write only what the
// launch before it does not touch.
#pragma once

namespace engram::cuda {

/// Waits until the previous kernel has ended and its writes are visible, and then lets the next one
/// start: cudaGridDependencySynchronize() and cudaTriggerProgrammaticLaunchCompletion().
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace engram::cuda
