// One block checks a packed call's offsets, before any kernel follows them.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

struct Args : Spans {
  int32_t* good;
  FaultRecord* faults;
};

__global__ void check_offsets_kernel(const __grid_constant__ Args args) {
  pdl_wait();
  bool good = true;
  for_each_item(args.sequences + 1, [&](int64_t i) {
    if (args.offset_is_good(i)) return;
    good = !report(args.faults, {FaultKind::kOperatorOffset, i, args.offsets[i], args.tokens});
  });
  good = __syncthreads_and(good);
  if (threadIdx.x == 0) *args.good = good;
}

}  // namespace

void check_offsets(const Spans& spans, int32_t* good, FaultRecord* faults, const Stream& stream) {
  launch(check_offsets_kernel, {1, threads_for(spans.sequences + 1, 512)}, stream,
         Args{spans, good, faults});
}

}  // namespace engram::cuda
