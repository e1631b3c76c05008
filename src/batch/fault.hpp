// Checks on the contents of a call's arrays, shared by the host and the GPUs.
//
// The host throws a fault before anything has changed. A GPU records its first one for
// Layer::check, and lets the sequence pass through with its slot unchanged; bad offsets do that to
// the whole call.
#pragma once

#include "batch/batch.hpp"

namespace engram {

enum class FaultKind : int32_t {
  kNone,
  kFirstOffset,
  kFallingOffset,   // limit: the offset before
  kOffsetPastEnd,   // limit: the tokens
  kSlotRange,       // limit: the slots
  kSlotRepeated,    // limit: the other index that names it
  kTokenRange,      // limit: the vocabulary's size
  kPastTokenRange,  // limit: the vocabulary's size
  kSnapshotRange,   // limit: the slots
  kSnapshotOffset,  // limit: the sequence's length
  kSnapshotRepeated,
  kRowRange,        // limit: the table's rows
  kSourceRange,     // limit: the slots
  kTargetRange,     // limit: the slots
  kTargetRepeated,  // limit: the other index that names it
  kRollbackCount,   // limit: the slot's allowance
  kStaleSlot,
};

struct Fault {
  FaultKind kind = FaultKind::kNone;
  int64_t index = 0;  // into the flat array at fault
  int64_t value = 0;
  int64_t limit = 0;

  ENGRAM_HD explicit operator bool() const { return kind != FaultKind::kNone; }
};

/// For i from 0 to batch.sequences, both included, of a batch with offsets.
ENGRAM_HD Fault check_offset(const Batch& batch, int64_t i) {
  const int64_t offset = batch.offsets[i];
  if (i == 0) return offset == 0 ? Fault{} : Fault{FaultKind::kFirstOffset, i, offset, 0};
  const int64_t before = batch.offsets[i - 1];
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

/// All that can be wrong with one sequence, but its tokens and a slot that another names too.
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
  if (is_masked(batch, token)) return {};
  const int64_t id = batch.ids[token];
  if (id >= 0 && id < hash.vocab_size) return {};
  return {FaultKind::kTokenRange, token, id, hash.vocab_size};
}

ENGRAM_HD Fault check_row_id(int64_t i, int64_t id, int64_t table_rows) {
  return id >= kNoRow && id < table_rows ? Fault{} : Fault{FaultKind::kRowRange, i, id, table_rows};
}

ENGRAM_HD Fault check_rollback(int64_t i, int64_t count, int64_t allowance) {
  if (count >= 0 && count <= allowance) return {};
  return {FaultKind::kRollbackCount, i, count, allowance};
}

}  // namespace engram
