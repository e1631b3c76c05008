// Moves slots' heads back, a thread for each. The rings stay as they are.
#include "backends/cuda/hash/slot_claims.cuh"
#include "backends/cuda/mixer/kernels.hpp"

namespace engram::cuda {
namespace {

__global__ void rollback_kernel(const __grid_constant__ EditArgs args) {
  __shared__ SlotClaims claims;
  pdl_wait();
  const StateView& state = args.state;
  const auto slot_of = [&](int32_t i) -> int32_t {
    return i < args.count && state.holds(args.slots[i]) ? args.slots[i] : -1;
  };
  const int32_t i = blockIdx.x * kCheckThreads + threadIdx.x;
  const int32_t slot = slot_of(i);
  claims.collect(slot, -1, args.count, slot_of);
  if (i >= args.count) return;
  report(args.faults, check_slot(state, FaultKind::kSlotRange, i, args.slots[i]));
  if (slot < 0) return;
  if (const auto [first, last] = claims.namers_of(slot); first != last) {
    report(args.faults, {FaultKind::kSlotRepeated, last, slot, first});
    return;
  }
  if (args.with[i] == 0) return;
  const SlotHeader header = SlotLayout::header(state.slot(slot));
  if (report(args.faults, check_rollback(state.layout, header, i, slot, args.with[i]))) return;
  store(state.slot(slot), state.layout.advanced(header, -args.with[i]));
}

}  // namespace

void roll_slots_back(const EditArgs& args, const Stream& stream) {
  launch(rollback_kernel, {unsigned(ceil_div(args.count, kCheckThreads)), kCheckThreads}, stream,
         args);
}

}  // namespace engram::cuda
