// GatherBlockQuantized on any axes and with broadcast scales: a thread for each element.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

__global__ void gather_elements_kernel(const __grid_constant__ GatherOp op) {
  pdl_wait();
  for_each_item(op.outer * op.count * op.inner, [&](int64_t at) {
    write_float(op.dtype, op.output.as<void>(), at, gathered_at(op, at));
  });
}

}  // namespace

void gather_elements(const GatherOp& op, const Stream& stream) {
  launch(gather_elements_kernel, grid_over(op.outer * op.count * op.inner, stream), stream, op);
}

}  // namespace engram::cuda
