// What the kernels for the real models' filters share: four taps, with a dilation of 3 in an Engram
// layer and of 1 in Qwen3.5 and Mamba. With both known to the compiler, all inputs of a thread's
// outputs stay in registers.
#pragma once

#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {

constexpr int kTaps = 4;

inline bool has_four_taps(const ConvOp& op) {
  return op.kernel == kTaps && (op.dilation == 1 || op.dilation == 3) && op.spare_history == 0;
}

/// Calls `visit` with a value of the element type, and the dilation as an integral_constant.
template <class Visit>
void with_four_taps(const ConvOp& op, const Visit& visit) {
  with_activation(op.dtype, [&](auto element) {
    if (op.dilation == 1) return visit(element, std::integral_constant<int, 1>{});
    visit(element, std::integral_constant<int, 3>{});
  });
}

/// Element n of consecutive packs. The compiler must know n.
template <class T>
__device__ __forceinline__ float element_of(const Pack<T>* packs, int n) {
  return packs[n / Pack<T>::kSize].floats()[n % Pack<T>::kSize];
}

}  // namespace engram::cuda
