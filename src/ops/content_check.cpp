#include "ops/content_check.hpp"

#include <algorithm>
#include <tuple>

#include "base/error.hpp"

namespace engram {
namespace {

bool on_device(const Tensor& tensor) { return tensor && !tensor.place.is_host(); }

/// The arguments are the fault's index, value and limit.
const char* wording(FaultKind kind) {
  switch (kind) {
    case FaultKind::kNone: break;
    case FaultKind::kFirstOffset: return "cu_seqlens: the first offset is {1}, but must be 0";
    case FaultKind::kFallingOffset:
      return "cu_seqlens: offset {0} is {1}, but may not be less than the {2} before it";
    case FaultKind::kOffsetPastEnd:
      return "cu_seqlens: offset {0} is {1}, but input_ids has only {2} tokens";
    case FaultKind::kSlotRange: return "slots: entry {0} is {1}, but the state has {2} slots";
    case FaultKind::kSlotRepeated:
      return "slots: entries {2} and {0} are both {1}, but a call may name a slot only once";
    case FaultKind::kTokenRange:
      return "input_ids: token {0} is {1}, which is outside the vocabulary of {2}";
    case FaultKind::kPastTokenRange:
      return "past_ids: entry {0} is {1}, which is outside the vocabulary of {2}";
    case FaultKind::kSnapshotRange:
      return "snapshot: target {0} is {1}, but the state has {2} slots";
    case FaultKind::kSnapshotOffset:
      return "snapshot: offset {0} is {1}, but must be from 0 to the sequence's {2} tokens";
    case FaultKind::kSnapshotRepeated:
      return "snapshot: target {0} is slot {1}, which this call already writes";
    case FaultKind::kRowRange:
      return "row_ids: entry {0} is {1}, but must be -1 or one of the table's {2} rows";
    case FaultKind::kSourceRange: return "sources: entry {0} is {1}, but the state has {2} slots";
    case FaultKind::kTargetRange: return "targets: entry {0} is {1}, but the state has {2} slots";
    case FaultKind::kTargetRepeated:
      return "targets: entries {2} and {0} are both {1}, but a call may write a slot only once";
    case FaultKind::kRollbackCount:
      return "counts: entry {0} is {1}, but that slot allows a rollback of 0 to {2} tokens";
    case FaultKind::kStaleSlot:
      return "pending: slot {1}, of sequence {0}, was written after the prefetch";
  }
  return "the device reported an unknown fault at index {0}";
}

}  // namespace

void throw_if(const Fault& fault) {
  if (!fault) return;
  throw_error(ENGRAM_ERROR_VALUE, wording(fault.kind),
              fmt::make_format_args(fault.index, fault.value, fault.limit));
}

Batch with_arrays(Batch batch, const BatchArgs& args) {
  batch.ids = args.input_ids.ints();
  batch.offsets = args.cu_seqlens.ints();
  batch.slots = args.slots.ints();
  batch.mask = args.mask.ints();
  batch.has_state = args.has_state.ints();
  batch.past_ids = args.past_ids.ints();
  batch.snapshot_targets = args.snapshot_targets.ints();
  batch.snapshot_offsets = args.snapshot_offsets.ints();
  return batch;
}

void ContentCheck::batch(Batch batch, const BatchArgs& args, const HashParams& hash) {
  written_.clear();
  knows_all_ = !on_device(args.cu_seqlens) && !on_device(args.slots) &&
               !on_device(args.has_state) && !on_device(args.snapshot_targets) &&
               !on_device(args.snapshot_offsets);
  batch = with_arrays(batch, args);
  if (on_device(args.cu_seqlens)) return;
  for (int64_t i = 0; batch.offsets && i <= batch.sequences; ++i) throw_if(check_offset(batch, i));
  // Without the slots it is unknown which sequences pass through, with their ids unread.
  if (on_device(args.slots) || batch.tokens == 0) return;
  if (on_device(args.past_ids)) batch.past_ids = {};
  if (on_device(args.has_state)) batch.has_state = {};
  if (on_device(args.snapshot_targets) || on_device(args.snapshot_offsets)) {
    batch.snapshot_targets = {};
  }
  const bool tokens_known = !on_device(args.input_ids) && !on_device(args.mask);
  for (int64_t b = 0; b < batch.sequences; ++b) {
    const Sequence sequence = sequence_span(batch, b);
    throw_if(check_sequence(batch, hash, sequence));
    if (!sequence.live || !tokens_known) continue;
    for (int64_t t = sequence.begin; t < sequence.end; ++t) {
      if (const Fault fault = check_token(batch, hash, t)) throw_if(fault);
    }
  }
  if (batch.state) collect_writes(batch);
}

void ContentCheck::collect_writes(const Batch& batch) {
  for (int64_t b = 0; b < batch.sequences; ++b) {
    const Sequence sequence = sequence_span(batch, b);
    if (!sequence.live) continue;
    const int64_t source = !batch.has_state || batch.has_state[b] != 0 ? sequence.slot : -1;
    written_.push_back({sequence.slot, b, source, sequence.length()});
    if (const int64_t target = snapshot_slot(batch, sequence); target >= 0) {
      written_.push_back({target, batch.sequences + b, source, batch.snapshot_offsets[b]});
    }
  }
  if (const SlotWrite* pair = find_repeat()) {
    throw_if(repeated_slot(batch, pair[0].index, pair[1].index));
  }
}

void ContentCheck::collect(const StateView& state, FaultKind kind, const Tensor& slots,
                           IntArray paired) {
  written_.clear();
  if (on_device(slots)) return;
  for (int64_t i = 0; i < slots.elements(); ++i) {
    const int64_t slot = slots.ints()[i];
    if (state.skips(slot) || (paired && state.skips(paired[i]))) continue;
    throw_if(check_slot(state, kind, i, slot));
    written_.push_back({slot, i});
  }
}

const SlotWrite* ContentCheck::find_repeat() {
  std::sort(written_.begin(), written_.end(), [](const SlotWrite& a, const SlotWrite& b) {
    return std::tie(a.slot, a.index) < std::tie(b.slot, b.index);
  });
  const auto same_slot = [](const SlotWrite& a, const SlotWrite& b) { return a.slot == b.slot; };
  const auto pair = std::adjacent_find(written_.begin(), written_.end(), same_slot);
  return pair == written_.end() ? nullptr : &*pair;
}

void ContentCheck::reset(const StateView& state, const Tensor& slots) {
  knows_all_ = !on_device(slots);
  collect(state, FaultKind::kSlotRange, slots, {});
}

void ContentCheck::fork(const StateView& state, const Tensor& sources, const Tensor& targets) {
  knows_all_ = !on_device(sources) && !on_device(targets);
  if (!knows_all_) return written_.clear();
  collect(state, FaultKind::kSourceRange, sources, targets.ints());
  collect(state, FaultKind::kTargetRange, targets, sources.ints());
  if (const SlotWrite* pair = find_repeat()) {
    throw_if({FaultKind::kTargetRepeated, pair[1].index, pair[1].slot, pair[0].index});
  }
  for (SlotWrite& write : written_) write.source = sources.ints()[write.index];
}

void ContentCheck::rollback(const StateView& state, const Tensor& slots, const Tensor& counts) {
  knows_all_ = !on_device(slots) && !on_device(counts);
  collect(state, FaultKind::kSlotRange, slots, {});
  if (const SlotWrite* pair = find_repeat()) {
    throw_if({FaultKind::kSlotRepeated, pair[1].index, pair[1].slot, pair[0].index});
  }
  if (!knows_all_) return written_.clear();
  for (SlotWrite& write : written_) {
    const int64_t count = counts.ints()[write.index];
    if (count < 0 || count > state.layout.max_rollback) {
      bad_value(
          "counts: entry {} is {}, but a rollback must be from 0 to the state's max_rollback of {}",
          write.index, count, state.layout.max_rollback);
    }
    write.source = write.slot;
    write.tokens = -count;
  }
  std::erase_if(written_, [](const SlotWrite& write) { return write.tokens == 0; });
}

void check_row_ids(const Tensor& row_ids, int64_t table_rows) {
  if (on_device(row_ids)) return;
  const IntArray ids = row_ids.ints();
  for (int64_t i = 0, count = row_ids.elements(); i < count; ++i) {
    if (const Fault fault = check_row_id(i, ids[i], table_rows)) throw_if(fault);
  }
}

}  // namespace engram
