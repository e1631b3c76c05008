// What a call does to a sequence's slot before the convolution reads it.
//
// A slot is a ring, so a new token's entry replaces one that other blocks may still have to read.
// Those entries are first saved, history position p at row begin + history + p of saved_values and
// saved_scales. After that the convolution needs no order among its blocks.
#pragma once

#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/layer/faults.cuh"
#include "backends/cuda/layer/kernels.hpp"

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

__device__ __forceinline__ void save_history(const TailArgs& args, const Sequence& s) {
  const SlotLayout& layout = args.batch.state.layout;
  for (int32_t p = -args.history; p < 0 && is_overwritten(layout, p, s.length()); ++p) {
    const int32_t index = layout.index(s.header.head, p);
    const int64_t row = s.begin + args.history + p;
    // The last threads have the fewest values to copy.
    for (int c = blockDim.x - 1 - threadIdx.x; c < args.streams; c += blockDim.x) {
      args.saved_scales[row * args.streams + c] =
          load_element<float>(s.history + layout.scales_at(index), c);
    }
    copy_bytes(args.saved_values + row * layout.value_bytes, s.history + layout.value_at(index),
               layout.value_bytes, threadIdx.x, blockDim.x);
  }
}

/// Whether the slot still holds what the rows were chosen under.
__device__ __forceinline__ bool is_unchanged(const TailArgs& args, const SequencePlan& plan) {
  const Sequence& s = plan.sequence;
  if (s.history == nullptr) return true;
  const SlotHeader header = args.batch.state.layout.header(s.history);
  return (slot_stamp(args.batch, args.hash, s) == plan.stamp) & (header.head == s.header.head) &
         (header.allowance == s.header.allowance);
}

/// Gives `target` the header and tokens after `count` tokens of the sequence. A position has the
/// same ring index before and after, so each thread reads only the entry that it writes.
__device__ __forceinline__ void write_tokens(const TailArgs& args, const Sequence& s, int64_t count,
                                             uint8_t* target) {
  const SlotLayout& layout = args.batch.state.layout;
  if (count < layout.length && target != s.history) {
    copy_slot(target, s.history, layout);
    __syncthreads();
  }
  for (int64_t p = count - 1 - threadIdx.x; p >= count - layout.length; p -= blockDim.x) {
    SlotLayout::set_token(target, layout.index(s.header.head, p),
                          token_at(args.batch, args.hash, s, p));
  }
  if (threadIdx.x == 0) store(target, layout.advanced(s.header, count));
}

/// One block's work for sequence b: its verdict, and all of its slots but the new tokens' values
/// and scales.
static __device__ __noinline__ void open_slot(const TailArgs& args, int64_t b) {
  const SequencePlan plan = args.sequences[b];
  const Sequence& s = plan.sequence;
  const StateView& state = args.batch.state;
  bool runs = s.live;
  if (runs && s.history != nullptr) {
    prefetch(s.history);
    save_history(args, s);
    runs = !__syncthreads_or(threadIdx.x == 0 && !is_unchanged(args, plan) &&
                             report(args.fault, {FaultKind::kStaleSlot, b, s.slot}));
  }
  if (threadIdx.x == 0) args.runs[b] = runs;
  if (!runs || !state) return;

  // The snapshot comes first, while the slot is as it was.
  const int64_t snapshot = snapshot_slot(args.batch, s);
#pragma unroll 1
  for (int own = snapshot < 0; own < 2; ++own) {
    write_tokens(args, s, own ? s.length() : args.batch.snapshot_offsets[b],
                 state.slot(own ? s.slot : snapshot));
    __syncthreads();
  }
}

}  // namespace engram::cuda
