// Notes what the slots hold at a prefetch. It runs on the caller's stream, where a later write to a
// slot cannot overtake it as it can overtake the fetch.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/layer/kernels.hpp"
#include "backends/cuda/layer/touch_batch.cuh"

namespace engram::cuda {
namespace {

__global__ void stamp_kernel(const __grid_constant__ CheckArgs args) {
  const Batch& batch = args.batch;
  await_previous();
  for_each_item(batch.sequences, [&](int64_t b) {
    Touches touches;
    touches.add_entries(batch, b);
    touches.settle();
    const Sequence s = with_history(batch, sequence_span(batch, b));
    args.sequences[b].stamp = slot_stamp(batch, args.hash, s);
  });
}

}  // namespace

void stamp_slots(const CheckArgs& check, const Stream& stream) {
  launch(stamp_kernel, grid_over(check.batch.sequences, stream), stream, check);
}

}  // namespace engram::cuda
