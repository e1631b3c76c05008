// Widens FP8 weights to the layer's dtype, once.
#include "backends/cuda/common/codes.cuh"
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/gemm/kernels.hpp"

namespace engram::cuda {
namespace {

struct Args : WeightMatrix {
  void* out;
};

template <class T>
__global__ void dequantize_weights_kernel(const __grid_constant__ Args args) {
  pdl_wait();
  for_each_item(args.outputs * args.inputs / 8, [&](int64_t eight) {
    const float scale =
        args.scales_of(8 * eight / args.inputs)[8 * eight % args.inputs / kScaleColumns];
    write_eight(static_cast<T*>(args.out) + 8 * eight,
                decode_e4m3(static_cast<const uint2*>(args.data)[eight]) * scale);
  });
}

}  // namespace

void dequantize_weights(const WeightMatrix& weights, void* out, const Stream& stream) {
  with_activation(weights.dtype, [&]<class T>(T) {
    launch(dequantize_weights_kernel<T>, grid_over(weights.outputs * weights.inputs / 8, stream),
           stream, Args{weights, out});
  });
}

}  // namespace engram::cuda
