// The slots' part of step(): a warp for each sequence writes its slot, once the tokens have read
// it. What does not depend on the gates is loaded before that wait.
#pragma once

#include "backends/cuda/mixer/slots.cuh"
#include "backends/cuda/mixer/step/marks.cuh"

namespace engram::cuda {

/// Copies a token's value and scales into a ring entry, after the token is done.
__device__ __forceinline__ void write_entry(const TailArgs& args, int64_t token, uint8_t* slot,
                                            int32_t index) {
  constexpr int kInFlight = 10;
  const SlotLayout& layout = args.batch.state.layout;
  const int lane = threadIdx.x % kWarp;
  const int packs = layout.value_bytes / sizeof(uint4);
  const uint4* from = static_cast<const uint4*>(args.projected) +
                      (token * (args.streams + 1) + args.streams) * packs;
  auto* to = reinterpret_cast<uint4*>(slot + layout.value_at(index));
  const Mark* mark = args.marks + token * args.streams + min(lane, args.streams - 1);
  float scale = 0;
  pdl_wait();
#pragma unroll 1
  for (int first = 0; first < packs; first += kInFlight * kWarp) {
    uint4 values[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      values[j] = __ldcg(from + min(first + j * kWarp + lane, packs - 1));
    }
    if (first == 0) scale = await_mark(mark, Progress::kDone);
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (const int i = first + j * kWarp + lane; i < packs) to[i] = values[j];
    }
  }
  if (lane < args.streams) reinterpret_cast<float*>(slot + layout.scales_at(index))[lane] = scale;
}

__device__ __forceinline__ void keep_slot(const TailArgs& args, int64_t b,
                                          const SequencePlan& plan) {
  const Sequence& s = plan.sequence;
  if (judge_sequence(args, b, plan) != Verdict::kRuns) return;
  const SlotLayout& layout = args.batch.state.layout;
  const bool has_entries = args.history > 0;
  // write_entry() waits for the last token, so that its loads are not behind this wait.
  const int64_t end = (s.end - (has_entries ? 1 : 0)) * args.streams;
  for (int64_t i = s.begin * args.streams + threadIdx.x % kWarp; i < end; i += kWarp) {
    await_mark(args.marks + i, Progress::kDone);
  }
  write_slots(args, s, [&](uint8_t* target, int32_t count, int32_t head) {
    // The newest comes first: the slot's own must not be written before that token is done.
    for (int32_t back = 1; has_entries && back <= min(count, layout.length); ++back) {
      write_entry(args, s.begin + count - back, target, layout.before(head, back));
    }
  });
}

}  // namespace engram::cuda
