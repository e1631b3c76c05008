// Copies slots. Every source is read before any target is written, so the copies go through
// scratch, in two launches. The first also checks the entries.
#include "backends/cuda/mixer/slots.cuh"

namespace engram::cuda {
namespace {

struct Args : EditArgs {
  bool writes;
};

__device__ void check_entries(const Args& args, int32_t i) {
  __shared__ SlotClaims claims;
  const StateView& state = args.state;
  const auto is_skipped = [&](int32_t j) {
    return j >= args.count || state.skips(args.slots[j]) || state.skips(args.with[j]);
  };
  const auto target_of = [&](int32_t j) -> int32_t {
    return !is_skipped(j) && state.holds(args.slots[j]) ? args.slots[j] : -1;
  };
  const int32_t target = target_of(i);
  claims.collect(target, -1, args.count, target_of);
  if (i >= args.count) return;
  const auto [first, last] = claims.namers_of(target);
  args.runs[i] =
      !is_skipped(i) &&
      !report(args.faults, check_slot(state, FaultKind::kSourceRange, i, args.with[i])) &&
      !report(args.faults, check_slot(state, FaultKind::kTargetRange, i, args.slots[i])) &&
      !(first != last && report(args.faults, {FaultKind::kTargetRepeated, last, target, first}));
}

__global__ void fork_kernel(const __grid_constant__ Args args) {
  pdl_wait();
  const int64_t i = blockIdx.x;
  if (i >= args.count) return check_entries(args, (i - args.count) * kCheckThreads + threadIdx.x);
  const StateView& state = args.state;
  uint8_t* copy = args.copies + i * state.layout.bytes();
  if (args.writes) {
    if (args.runs[i] != 0) copy_slot(state.slot(args.slots[i]), copy, state.layout);
  } else if (state.holds(args.with[i])) {
    copy_slot(copy, state.slot(args.with[i]), state.layout);
  }
}

}  // namespace

void fork_slots(const EditArgs& args, const Stream& stream) {
  const unsigned entries = args.count;
  const unsigned checks = ceil_div(args.count, kCheckThreads);
  launch(fork_kernel, {entries + checks, kCheckThreads}, stream, Args{args, false});
  launch(fork_kernel, {entries, kCheckThreads}, stream, Args{args, true});
}

}  // namespace engram::cuda
