// What host code and kernels' launchers share. It is kept small: every .cu file includes it.
#pragma once

#include <cuda_runtime_api.h>

#include "base/dtype.hpp"

namespace engram::cuda {

struct Launches;

/// Where a kernel is launched.
struct Stream {
  cudaStream_t handle = nullptr;
  int multiprocessors = 0;
  int shared_bytes = 0;       // the most that one block may ask for
  bool overlaps = false;      // a kernel may start while the one before it ends; see ptx/pdl.cuh
  Launches* noted = nullptr;  // if set, launches are only noted there; see launch_graph.hpp
};

/// Throws unless the status is success. `doing` completes "CUDA failed while".
void check(cudaError_t status, const char* doing);

/// The oldest GPU that the loaded kernels' code could run on, as 80 or 90.
int kernel_architecture();

/// Whether every one of the addresses and sizes is a multiple of `bytes`.
template <class... Values>
bool all_aligned(int64_t bytes, Values... values) {
  return ((... | (uintptr_t)values) & (bytes - 1)) == 0;
}

}  // namespace engram::cuda
