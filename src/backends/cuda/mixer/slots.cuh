// What a call does to a sequence's slot.
//
// A slot is a ring, so a new token's entry replaces one that other blocks may still have to read.
// step() waits for those. Ahead of convolve() such entries are saved instead, history position p at
// row begin + history + p of saved_values and saved_scales, so its blocks need no order.
#pragma once

#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/hash/slot_claims.cuh"
#include "backends/cuda/hash/touch_batch.cuh"
#include "backends/cuda/mixer/kernels.hpp"

namespace engram::cuda {

/// Whether a call of `length` tokens overwrites the entry at a negative position.
__device__ __forceinline__ bool is_overwritten(const SlotLayout& layout, int32_t position,
                                               int32_t length) {
  return position + layout.length < length;
}

/// By `threads` threads, at any alignment. With `from` null it writes zeros.
__device__ __forceinline__ void copy_bytes(uint8_t* to, const uint8_t* from, int64_t bytes,
                                           int thread, int threads) {
  const auto copy = [&]<class Unit>(Unit) {
    const auto* source = reinterpret_cast<const Unit*>(from);
    const int64_t units = bytes / sizeof(Unit);
    // Two loads before the first store, which might alias them as far as the compiler knows.
#pragma unroll 1
    for (int64_t i = thread; i < units; i += 2 * threads) {
      const int64_t next = i + threads < units ? i + threads : i;
      const Unit first = from != nullptr ? source[i] : Unit{};
      const Unit second = from != nullptr ? source[next] : Unit{};
      reinterpret_cast<Unit*>(to)[i] = first;
      reinterpret_cast<Unit*>(to)[next] = second;
    }
  };
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 16 == 0) {
    copy(uint4{});
  } else {
    copy(uint8_t{});
  }
}

__device__ __forceinline__ void copy_slot(uint8_t* to, const uint8_t* from,
                                          const SlotLayout& layout) {
  copy_bytes(to, from, layout.bytes(), threadIdx.x, blockDim.x);
}

/// One block's share of a sequence's overwritten entries: every `step`-th from `first` on.
__device__ __forceinline__ void save_history(const TailArgs& args, int64_t b, int first, int step) {
  const SequencePlan plan = args.sequences[b];
  const Sequence& s = plan.sequence;
  if (plan.verdict() != Verdict::kRuns || s.history == nullptr) return;
  const SlotLayout& layout = args.batch.state.layout;
  const auto index_of = [&](int32_t p) { return layout.before(s.header.head, -p); };
  for (int32_t p = first - args.history; p < 0 && p + args.history < s.length(); p += step) {
    // The token that reaches back to p also reads every dilation-th entry after it.
    for (int32_t read = p; read < 0; read += args.dilation) {
      const uint8_t* value = s.history + layout.value_at(index_of(read));
      if (threadIdx.x * 64 < layout.value_bytes) prefetch(value + threadIdx.x * 64);
      if (threadIdx.x == 0) prefetch(s.history + layout.scales_at(index_of(read)));
    }
    if (!is_overwritten(layout, p, s.length())) continue;
    const int64_t row = s.begin + args.history + p;
    const uint8_t* scales = s.history + layout.scales_at(index_of(p));
    copy_bytes(args.saved_values + row * layout.value_bytes,
               s.history + layout.value_at(index_of(p)), layout.value_bytes, threadIdx.x,
               blockDim.x);
    for (int c = threadIdx.x; c < args.streams; c += blockDim.x) {
      args.saved_scales[row * args.streams + c] = load_element<float>(scales, c);
    }
  }
}

/// Whether a slot still holds what it did when its prefetch began, and so what the rows were chosen
/// under. The fetch came in between, so the header that it found is part of the stamp.
__device__ __forceinline__ bool is_unchanged(const TailArgs& args, const uint8_t* slot,
                                             const SequencePlan& plan) {
  __builtin_assume(__isGlobal(slot));
  return slot_stamp(args.batch, args.hash, slot, plan.sequence.header) == plan.stamp;
}

/// By a warp: the last word on sequence b.
__device__ __forceinline__ Verdict judge_sequence(const TailArgs& args, int64_t b,
                                                  const SequencePlan& plan) {
  const Sequence& s = plan.sequence;
  if (plan.verdict() != Verdict::kRuns || !args.stamped || !s.reads_slot) return plan.verdict();
  const int lane = threadIdx.x % kWarp;
  Touches touches;
  touches.add_slot(args.batch, s);
  touches.add(args.batch.input_ids, max(s.end - 1 - lane, s.begin));
  touches.settle();
  if (__all_sync(kWholeWarp, is_unchanged(args, args.batch.state.slot(s.slot), plan)))
    return Verdict::kRuns;
  if (lane == 0) report(args.faults, {FaultKind::kStaleSlot, b, s.slot});
  return Verdict::kFails;
}

/// A warp gives `target` the header and tokens after `count` tokens of the sequence. A position has
/// the same ring index before and after, so each lane reads only the entry that it writes.
template <class Entries>
__device__ __forceinline__ void write_slot(const TailArgs& args, const Sequence& s, int32_t count,
                                           uint8_t* target, const Entries& entries) {
  const SlotLayout& layout = args.batch.state.layout;
  const int lane = threadIdx.x % kWarp;
  if (count < layout.length && target != s.history) {
    copy_bytes(target, s.history, layout.bytes(), lane, kWarp);
    __syncwarp();
  }
  const SlotHeader header = layout.advanced(s.header, count);
  // The history's tokens are in place already, unless the caller gave others.
  const int32_t known = min(count + (args.batch.past_ids ? args.hash.order - 1 : 0), layout.length);
#pragma unroll 1
  for (int32_t first = 0; first == 0 || first < known; first += kWarp) {
    const int32_t back = first + lane + 1;
    const int64_t token = back <= known ? token_at(args.batch, args.hash, s, count - back) : 0;
    if (first == 0) entries(target, count, header.head);
    if (back <= known) SlotLayout::set_token(target, layout.before(header.head, back), token);
  }
  if (lane == 0) store(target, header);
}

/// By a warp, for each slot of a running sequence. entries(slot, count, new head) may write the new
/// tokens' values and scales. It is called before a slot with history changes.
template <class Entries>
__device__ __forceinline__ void write_slots(const TailArgs& args, const Sequence& s,
                                            const Entries& entries) {
  // The snapshot comes first, while the slot is as it was.
  const int64_t snapshot = snapshot_slot(args.batch, s);
#pragma unroll 1
  for (int own = snapshot < 0; own < 2; ++own) {
    __syncwarp();
    write_slot(args, s, own ? s.length() : args.batch.snapshot_offsets[s.index],
               args.batch.state.slot(own ? s.slot : snapshot), entries);
  }
}

/// One warp's work for sequence b: its verdict, and all of its slots but the new tokens' values and
/// scales.
__device__ __forceinline__ void open_slot(const TailArgs& args, int64_t b) {
  const SequencePlan plan = args.sequences[b];
  const Verdict verdict = judge_sequence(args, b, plan);
  if (threadIdx.x % kWarp == 0) args.verdicts[b] = verdict;
  if (verdict == Verdict::kRuns && args.batch.state)
    write_slots(args, plan.sequence, [](auto...) {});
}

}  // namespace engram::cuda
