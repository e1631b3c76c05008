// Makes slots new, a block for each. Naming one twice does no harm.
#include "backends/cuda/mixer/slots.cuh"

namespace engram::cuda {
namespace {

__global__ void reset_kernel(const __grid_constant__ EditArgs args) {
  pdl_wait();
  const StateView& state = args.state;
  const int64_t slot = args.slots[blockIdx.x];
  if (threadIdx.x == 0) {
    report(args.faults, check_slot(state, FaultKind::kSlotRange, blockIdx.x, slot));
  }
  if (state.holds(slot)) copy_slot(state.slot(slot), nullptr, state.layout);
}

}  // namespace

void reset_slots(const EditArgs& args, const Stream& stream) {
  launch(reset_kernel, {unsigned(args.count), 256}, stream, args);
}

}  // namespace engram::cuda
