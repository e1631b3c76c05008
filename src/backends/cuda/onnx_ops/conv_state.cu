// The convolution's states, in a launch of their own.
#include "backends/cuda/onnx_ops/conv_state.cuh"

namespace engram::cuda {
namespace {

template <class T>
__global__ void conv_state_kernel(const __grid_constant__ Checked<ConvOp> op) {
  pdl_wait();
  write_states<T>(op);
}

}  // namespace

void conv_state(const Checked<ConvOp>& op, const Stream& stream) {
  launch(op.dtype == DType::kF32 ? conv_state_kernel<uint32_t> : conv_state_kernel<uint16_t>,
         grid_over(op.spans.sequences * op.channels, stream), stream, op);
}

}  // namespace engram::cuda
