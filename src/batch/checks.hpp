// Checks on the contents of a call's arrays, shared by the host and the GPUs. Bad offsets fail
// the whole call, and any other fault one sequence.
#pragma once

#include "batch/batch.hpp"

namespace engram {

/// For i from 0 to batch.sequences, both included, of a batch with offsets.
ENGRAM_HD Fault check_offset(const Batch& batch, int64_t i) {
  const int64_t offset = batch.cu_seqlens[i];
  if (i == 0) return offset == 0 ? Fault{} : Fault{FaultKind::kFirstOffset, i, offset, 0};
  const int64_t before = batch.cu_seqlens[i - 1];
  if (offset < before) return {FaultKind::kFallingOffset, i, offset, before};
  if (offset > batch.tokens) return {FaultKind::kOffsetPastEnd, i, offset, batch.tokens};
  return {};
}

ENGRAM_HD Fault check_slot(const StateView& state, FaultKind kind, int64_t i, int64_t slot) {
  return state.skips(slot) || state.holds(slot) ? Fault{} : Fault{kind, i, slot, state.slots};
}

/// The slot that gets a sequence's snapshot, or -1.
ENGRAM_HD int64_t snapshot_slot(const Batch& batch, const Sequence& s) {
  if (!s.live || !batch.snapshot_targets) return -1;
  const int64_t target = batch.snapshot_targets[s.index];
  return batch.state.holds(target) ? target : -1;
}

/// All that can be wrong with one sequence, but its tokens, a slot that another names too, and
/// what read_header() finds.
ENGRAM_HD Fault check_sequence(const Batch& batch, const HashParams& hash, const Sequence& s) {
  const int64_t b = s.index;
  if (s.length() == 0) return {};
  if (!s.live) return check_slot(batch.state, FaultKind::kSlotRange, b, s.slot);
  for (int64_t i = b * (hash.order - 1); batch.past_ids && i < (b + 1) * (hash.order - 1); ++i) {
    if (batch.past_ids[i] >= hash.vocab_size) {
      return {FaultKind::kPastTokenRange, i, batch.past_ids[i], hash.vocab_size};
    }
  }
  if (!batch.snapshot_targets) return {};
  if (snapshot_slot(batch, s) < 0) {
    return check_slot(batch.state, FaultKind::kSnapshotRange, b, batch.snapshot_targets[b]);
  }
  const int64_t offset = batch.snapshot_offsets[b];
  if (offset < 0 || offset > s.length()) return {FaultKind::kSnapshotOffset, b, offset, s.length()};
  return {};
}

/// A call writes the slots written_slot(0 .. 2 * sequences - 1), which must differ: the sequences'
/// own, then their snapshots'. -1 is none.
ENGRAM_HD int64_t written_slot(const Batch& batch, int64_t i) {
  if (i >= batch.sequences) return snapshot_slot(batch, sequence_span(batch, i - batch.sequences));
  const Sequence s = sequence_span(batch, i);
  return s.live ? s.slot : -1;
}

/// The fault of written slots `earlier` and `later` being the same.
ENGRAM_HD Fault repeated_slot(const Batch& batch, int64_t earlier, int64_t later) {
  const int64_t slot = written_slot(batch, later);
  if (later < batch.sequences) return {FaultKind::kSlotRepeated, later, slot, earlier};
  return {FaultKind::kSnapshotRepeated, later - batch.sequences, slot, 0};
}

/// For a token of a live sequence.
ENGRAM_HD Fault check_token(const Batch& batch, const HashParams& hash, int64_t token) {
  if (is_hidden(batch, token)) return {};
  const int64_t id = batch.input_ids[token];
  if (id >= 0 && id < hash.vocab_size) return {};
  return {FaultKind::kTokenRange, token, id, hash.vocab_size};
}

/// For entry i of a rollback, which names a slot with this header.
ENGRAM_HD Fault check_rollback(const SlotLayout& layout, const SlotHeader& header, int64_t i,
                               int64_t slot, int64_t count) {
  if (!layout.accepts(header)) return {FaultKind::kForeignSlot, i, slot};
  if (count >= 0 && count <= header.allowance) return {};
  return {FaultKind::kRollbackCount, i, count, header.allowance};
}

}  // namespace engram
