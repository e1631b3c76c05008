// Notes what the slots hold at a prefetch. It runs on the caller's stream, where a later write to a
// slot cannot overtake it as it can overtake the fetch.
#include "backends/cuda/mixer/slots.cuh"

namespace engram::cuda {
namespace {

__global__ void stamp_kernel(const __grid_constant__ CheckArgs args) {
  const Batch& batch = args.batch;
  pdl_wait();
  for_each_item(batch.sequences, [&](int64_t b) {
    Touches touches;
    touches.add_entries(batch, b);
    touches.settle();
    const Sequence s = with_history(batch, sequence_span(batch, b));
    if (s.history == nullptr) return;
    args.sequences[b].stamp = stamp_of(batch, args.hash, s.history, s.header.head);
  });
}

}  // namespace

void stamp_slots(const CheckArgs& check, const Stream& stream) {
  launch(stamp_kernel, grid_over(check.batch.sequences, stream), stream, check);
}

}  // namespace engram::cuda
