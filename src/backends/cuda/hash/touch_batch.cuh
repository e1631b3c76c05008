// Loads that run ahead of batch/batch.hpp. Its functions read one entry after the other, each
// behind a branch on the last; with the entries in L1 they pay for one trip to memory instead of
// one each.
#pragma once

#include "batch/batch.hpp"

namespace engram::cuda {

/// Real loads, since the prefetch instructions reach only L2.
class Touches {
 public:
  __device__ void add(uint32_t loaded) { bits_ ^= loaded; }
  __device__ void add(const void* address) {
    __builtin_assume(__isGlobal(address));
    add(*static_cast<const uint8_t*>(address));
  }

  /// Entry i, if the array is there.
  __device__ void add(const IntArray& array, int32_t i) {
    if (array) add(array.data.as<uint8_t>() + int64_t{i} * array.element_bytes);
  }

  /// Entry i of the arrays that lead to a slot, and token i: while decoding they belong together.
  __device__ void add_entries(const Batch& batch, int32_t i) {
    const int32_t b = min(i, int32_t(batch.sequences) - 1);
    add(batch.input_ids, min(i, int32_t(batch.tokens) - 1));
    if (b < 0) return;
    add(batch.cu_seqlens, b);
    add(batch.cu_seqlens, b + 1);
    add(batch.slots, b);
    add(batch.has_state, b);
    add(batch.past_lengths, b);
  }

  /// The header and the ring of tokens, which L1 holds in sectors of 32 bytes.
  __device__ void add_slot(const uint8_t* slot, const SlotLayout& layout) {
    const int32_t last = SlotLayout::token_at(layout.length) - 1;
#pragma unroll
    for (int at = 0; at <= 64; at += 32) add(slot + min(at, last));
  }

  __device__ void add_slot(const Batch& batch, const Sequence& s) {
    if (s.live && batch.state) add_slot(batch.state.slot(s.slot), batch.state.layout);
  }

  /// Waits for the loads. The harmless use of what they gave keeps the compiler from dropping them.
  /// It does happen now and then, so it must be quick: even __nanosleep(0) takes microseconds.
  __device__ void settle() const {
    if (bits_ == 0xA5) asm volatile("pmevent 0;");
    asm volatile("" ::: "memory");  // so that the same address can be touched again
  }

 private:
  uint32_t bits_ = 0;
};

/// read_header(), in two trips to memory at most.
__device__ __forceinline__ Fault read_history(const Batch& batch, Sequence& span) {
  Touches touches;
  touches.add_slot(batch, span);
  touches.settle();
  return read_header(batch, span);
}

}  // namespace engram::cuda
