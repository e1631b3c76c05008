// Dequantizes a panel of FP8 weights to the layer's dtype, for cuBLASLt's GEMM with many tokens.
// The activations then keep their precision, which an FP8 GEMM would cost them.
#include "backends/cuda/common/codes.cuh"
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/gemm/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 8;  // of a thread, loaded together; they share a scale
static_assert(kScaleRows % kRows == 0);

struct Args : WeightMatrix {
  int64_t first;
  void* out;
};

template <class T>
__global__ void dequantize_weights_kernel(const __grid_constant__ Args args) {
  const int input = (blockIdx.y * kThreads + threadIdx.x) * 8;
  const int64_t local = int64_t{blockIdx.x} * kRows;
  const int64_t row = args.first + local;
  if (input >= args.inputs) return pdl_wait();

  // 1. Load the codes and their scale while the previous kernel runs.
  const auto* codes = static_cast<const uint8_t*>(args.data) + row * args.inputs + input;
  uint2 eights[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    eights[r] = __ldcs(reinterpret_cast<const uint2*>(codes + r * args.inputs));
  }
  const float scale =
      args.scales[row / kScaleRows * (args.inputs / kScaleColumns) + input / kScaleColumns];

  // 2. Store once that has ended: it may be the GEMM that reads the panel before this one.
  pdl_wait();
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    write_eight(static_cast<T*>(args.out) + (local + r) * args.inputs + input,
                decode_e4m3(eights[r]) * scale);
  }
}

}  // namespace

void dequantize_weights(const WeightMatrix& weights, int64_t first, int64_t count, void* out,
                        const Stream& stream) {
  const dim3 blocks(count / kRows, ceil_div(weights.inputs, 8 * kThreads));
  with_activation(weights.dtype, [&]<class T>(T) {
    launch(dequantize_weights_kernel<T>, {blocks, kThreads}, stream, Args{weights, first, out});
  });
}

}  // namespace engram::cuda
