// The checks of a batch's contents. In a layer's call they run in the first blocks of the fetch,
// beside its reads. A block finds all that is wrong of one kind with its own sequences, so no
// verdict needs clearing first. The kinds run side by side, since one after the other they would
// take longer than the fetch itself.
#pragma once

#include "backends/cuda/hash/kernels.hpp"
#include "backends/cuda/hash/slot_claims.cuh"
#include "backends/cuda/hash/touch_batch.cuh"

namespace engram::cuda {

enum CheckKind : uint8_t { kCheckSpans, kCheckTokens, kCheckSlots, kCheckKinds };

/// With no sequences there is still an offset to check.
inline int check_blocks_for(const Batch& batch) {
  return kCheckKinds * std::max<int>(1, ceil_div(batch.sequences, kCheckThreads));
}

__device__ __forceinline__ bool whole_call_fails(const CheckArgs& args) {
  const Batch& batch = args.batch;
  bool fails = false;
  for (int64_t i = threadIdx.x; batch.cu_seqlens && i <= batch.sequences; i += kCheckThreads) {
    fails |= report(args.faults, check_offset(batch, i));
  }
  return __syncthreads_or(fails);
}

/// A token outside the vocabulary, or one of whose rows could not be read. The block shares its
/// sequences' tokens, since one sequence may hold nearly all of them.
__device__ __forceinline__ bool has_bad_token(const CheckArgs& args, int64_t first_sequence) {
  __shared__ int bad[kCheckThreads];
  const Batch& batch = args.batch;
  bad[threadIdx.x] = 0;
  __syncthreads();
  const int64_t last_sequence = clamp(first_sequence + kCheckThreads, 0, batch.sequences) - 1;
  const int64_t begin = sequence_span(batch, first_sequence).begin + threadIdx.x;
  const int64_t end = sequence_span(batch, last_sequence).end;
  // Without a branch on what they load, the first loop's loads are all in flight together.
  bool suspect = false;
  const auto scan = [&](const auto* ids) {
#pragma unroll 8
    for (int64_t t = begin; t < end; t += kCheckThreads) {
      suspect |= static_cast<uint64_t>(ids[t]) >= static_cast<uint64_t>(args.hash.vocab_size);
    }
  };
  if (batch.input_ids.element_bytes == 8) {
    scan(batch.input_ids.data.as<const int64_t>());
  } else {
    scan(batch.input_ids.data.as<const int32_t>());
  }
  for (int64_t t = begin; suspect && t < end; t += kCheckThreads) {
    const Fault fault = check_token(batch, args.hash, t);
    if (!fault) continue;
    const Sequence s = sequence_span(batch, sequence_index_of(batch, t));
    if (s.live && report(args.faults, fault)) atomicOr(&bad[s.index - first_sequence], 1);
  }
  const int64_t heads = (args.hash.order - 1) * args.hash.heads_per_order;
  for (int64_t t = begin; args.failed != nullptr && t < end; t += kCheckThreads) {
    uint8_t failed = 0;
    for (int64_t j = 0; j < heads; ++j) failed |= args.failed[t * heads + j];
    if (failed != 0) atomicOr(&bad[sequence_index_of(batch, t) - first_sequence], 1);
  }
  __syncthreads();
  return bad[threadIdx.x] != 0;
}

__device__ __forceinline__ bool shares_a_slot(const CheckArgs& args, const Sequence& s) {
  __shared__ SlotClaims claims;
  const Batch& batch = args.batch;
  if (!batch.snapshot_targets && (!batch.slots || batch.sequences == 1)) return false;
  const int32_t written[] = {s.live ? int32_t(s.slot) : -1, int32_t(snapshot_slot(batch, s))};
  if (!batch.snapshot_targets && batch.sequences <= kWarp) {  // one warp has them all
    const unsigned namers = __match_any_sync(kWholeWarp, written[0]);
    return written[0] >= 0 && __popc(namers) > 1 &&
           report(args.faults, repeated_slot(batch, __ffs(namers) - 1, 31 - __clz(namers)));
  }
  claims.collect(written[0], written[1], (batch.snapshot_targets ? 2 : 1) * batch.sequences,
                 [&](int32_t i) {
                   return i == s.index && i < batch.sequences ? written[0] : written_slot(batch, i);
                 });
  bool shares = false;
#pragma unroll
  for (const int32_t slot : written) {
    const auto [first, last] = claims.namers_of(slot);
    if (first != last) shares = report(args.faults, repeated_slot(batch, first, last));
  }
  return shares;
}

__device__ __forceinline__ void check_sequences(const CheckArgs& args, int block) {
  const int64_t first = int64_t{block / kCheckKinds} * kCheckThreads;
  const int kind = block % kCheckKinds;
  const Batch& batch = args.batch;
  Touches touches;
  touches.add_entries(batch, first + threadIdx.x);
  touches.settle();
  const Sequence span = sequence_span(batch, first + threadIdx.x);
  const bool fails = whole_call_fails(args);
  if (block == 0 && threadIdx.x == 0) {
    args.sequences[batch.sequences].of_span = fails ? Verdict::kFails : Verdict::kPasses;
  }
  touches.add_entries(batch, first + threadIdx.x);  // as in the fetch, L1 may be empty again
  touches.settle();
  if (batch.sequences == 0) return;
  const bool exists = span.index < batch.sequences;
  SequencePlan& plan = args.sequences[exists ? span.index : 0];
  if (kind == kCheckSpans) {
    const bool bad = fails || report(args.faults, check_sequence(batch, args.hash, span));
    const Verdict unless_bad = span.live ? Verdict::kRuns : Verdict::kPasses;
    if (exists) plan.of_span = bad ? Verdict::kFails : unless_bad;
  } else if (kind == kCheckTokens) {
    const bool bad = fails || has_bad_token(args, first);
    if (exists) plan.bad_token = bad;
  } else {
    const bool bad = fails || shares_a_slot(args, span);
    if (exists) plan.shares_slot = bad;
  }
}

}  // namespace engram::cuda
