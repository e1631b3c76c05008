// What the first warp of a block of step() finds out for the others: where each token's history is,
// and whether the token runs.
#pragma once

#include "backends/cuda/mixer/slots.cuh"
#include "backends/cuda/mixer/step/marks.cuh"

namespace engram::cuda {

constexpr int kTaps = 4;  // counted from the newest here
constexpr int kOldTaps = kTaps - 1;
constexpr int kBlockTokens = kWarp / kTaps;

struct StepArgs : TailArgs {
  int32_t block_tokens;
  uint32_t first_keeper;  // a ticket
  uint32_t row_bytes;
  uint32_t ring_values;  // from a slot's start
  uint32_t ring_scales;
};

/// Where a token's convolution finds its older inputs, *scales[j] * values[j][column]. Null stands
/// for zeros.
struct alignas(16) History {
  const uint8_t* values[kOldTaps];
  const float* scales[kOldTaps];
};

/// What the first warp finds out for the block's tokens.
struct Notes {
  History history[kBlockTokens];
  TokenPlan plans[kBlockTokens];
  Verdict verdicts[kBlockTokens];
};

/// The first warp's work. Its lanes are the block's tokens by their taps.
struct Leader {
  const StepArgs& args;
  Notes& notes;
  uint32_t stream;
  int32_t first;
  int32_t count;
  int i = min(int(threadIdx.x / kTaps), count - 1);
  int tap = threadIdx.x % kTaps;
  int32_t back = tap * args.dilation;
  bool writes = threadIdx.x < count * kTaps;

  __device__ bool is_old() const { return tap > 0 && tap < args.taps; }
  __device__ const Mark* mark() const {
    return args.marks + uint32_t((first + i - back) * args.streams + stream);
  }

  __device__ void find_history() const {
    const TokenPlan plan = read_past_l1(args.tokens + first + i);
    const SlotLayout& layout = args.batch.state.layout;
    const uint8_t* values = nullptr;
    const float* scale = nullptr;
    if (is_old() && back <= plan.position) {
      const uint32_t row = (first + i - back + 1) * (args.streams + 1) - 1;
      values = static_cast<const uint8_t*>(args.projected) + uint64_t{row} * args.row_bytes;
      scale = scale_in(mark());
    } else if (is_old() && plan.has_history) {
      const uint32_t index = layout.before(plan.index, back);
      values = plan.slot + (args.ring_values + index * args.row_bytes);
      scale = reinterpret_cast<const float*>(plan.slot + args.ring_scales) +
              (index * args.streams + stream);
    }
    if (writes && tap == 0) notes.plans[i] = plan;
    if (writes && tap > 0) {
      notes.history[i].values[tap - 1] = values;
      notes.history[i].scales[tap - 1] = scale;
    }
  }

  __device__ void judge() const {
    const TokenPlan& plan = notes.plans[i];
    const bool may_be_stale = args.stamped && plan.reads_slot;
    const auto* slot = static_cast<const uint8_t*>(__builtin_assume_aligned(plan.slot, 16));
    Touches touches;
    if (may_be_stale) touches.add_slot(slot, args.batch.state.layout);
    const SequencePlan sequence = read_past_l1(args.sequences + plan.sequence);
    touches.settle();
    const bool is_stale =
        sequence.verdict() == Verdict::kRuns && may_be_stale && !is_unchanged(args, slot, sequence);
    if (writes && tap == 0) notes.verdicts[i] = is_stale ? Verdict::kFails : sequence.verdict();
  }

  __device__ void await_scales() const {
    if (is_old() && back <= notes.plans[i].position) await_mark(mark(), Progress::kGated);
  }
};

}  // namespace engram::cuda
