// A copy between two layouts, which makes strided arguments contiguous and results strided.
#include "backends/cuda/common/copy.hpp"
#include "backends/cuda/common/launch.cuh"

namespace engram::cuda {
namespace {

template <class Unit>
__device__ void move(uint8_t* to, const uint8_t* from) {
  *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
}

__global__ void copy_kernel(const __grid_constant__ CopyArgs args) {
  pdl_wait();
  for_each_item(args.units, [&](int64_t rest) {
    uint8_t* to = args.to;
    const uint8_t* from = args.from;
#pragma unroll 1
    for (int i = 0; i < args.rank; ++i) {
      const CopyArgs::Axis& axis = args.axes[i];
      const int64_t position = rest % axis.size;
      to += position * axis.to_stride;
      from += position * axis.from_stride;
      rest /= axis.size;
    }
    switch (args.unit) {
      case 16: return move<uint4>(to, from);
      case 8: return move<uint64_t>(to, from);
      case 4: return move<uint32_t>(to, from);
      case 2: return move<uint16_t>(to, from);
      default: return move<uint8_t>(to, from);
    }
  });
}

}  // namespace

void copy_strided(const CopyArgs& args, const Stream& stream) {
  launch(copy_kernel, grid_over(args.units, stream), stream, args);
}

int kernel_architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, copy_kernel), "loading the kernels for this GPU");
  return attributes.ptxVersion;
}

}  // namespace engram::cuda
