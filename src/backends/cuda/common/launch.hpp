// The host's side of a kernel launch. Kernels' files use it through launch.cuh.
#pragma once

#include <span>

#include "backends/cuda/common/stream.hpp"

namespace engram::cuda {

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;  // dynamic
  // A multiprocessor divides its memory between L1 and shared memory only while it is idle. With
  // this, a later kernel that needs nearly all of it can start beside this one.
  bool max_shared_carveout = false;
  unsigned cluster = 1;  // blocks along x that run together; more than one needs Hopper
};

/// Launches a __global__ function of one parameter, whose bytes `args` are. It is a programmatic
/// dependent launch if the stream overlaps kernels. The stream's device must be current.
void launch_kernel(const void* kernel, const Grid& grid, const Stream& stream,
                   std::span<const std::byte> args);

}  // namespace engram::cuda
