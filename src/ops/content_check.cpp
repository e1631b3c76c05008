#include "ops/content_check.hpp"

#include <algorithm>

#include "core/error.hpp"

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
  batch = with_arrays(batch, args);
  if (on_device(args.cu_seqlens)) return;
  for (int64_t i = 0; batch.offsets && i <= batch.sequences; ++i) throw_if(check_offset(batch, i));
  // Without the slots it is unknown which sequences pass through, with their ids unread.
  if (on_device(args.slots) || batch.tokens == 0) return;
  if (on_device(args.past_ids)) batch.past_ids = {};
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
  for (int64_t i = 0; batch.state && i < 2 * batch.sequences; ++i) {
    if (const int64_t slot = written_slot(batch, i); slot >= 0) written_.emplace_back(slot, i);
  }
  if (const Named* pair = find_repeat()) {
    throw_if(repeated_slot(batch, pair[0].second, pair[1].second));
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
    written_.emplace_back(slot, i);
  }
}

const ContentCheck::Named* ContentCheck::find_repeat() {
  std::sort(written_.begin(), written_.end());
  const auto same_slot = [](const Named& a, const Named& b) { return a.first == b.first; };
  const auto pair = std::adjacent_find(written_.begin(), written_.end(), same_slot);
  return pair == written_.end() ? nullptr : &*pair;
}

void ContentCheck::reset(const StateView& state, const Tensor& slots) {
  collect(state, FaultKind::kSlotRange, slots, {});
}

void ContentCheck::fork(const StateView& state, const Tensor& sources, const Tensor& targets) {
  written_.clear();
  if (on_device(sources) || on_device(targets)) return;
  collect(state, FaultKind::kSourceRange, sources, targets.ints());
  collect(state, FaultKind::kTargetRange, targets, sources.ints());
  if (const Named* pair = find_repeat()) {
    throw_if({FaultKind::kTargetRepeated, pair[1].second, pair[1].first, pair[0].second});
  }
}

void ContentCheck::rollback(const StateView& state, bool state_on_host, const Tensor& slots,
                            const Tensor& counts) {
  collect(state, FaultKind::kSlotRange, slots, {});
  if (const Named* pair = find_repeat()) {
    throw_if({FaultKind::kSlotRepeated, pair[1].second, pair[1].first, pair[0].second});
  }
  if (on_device(counts)) return written_.clear();
  for (const auto& [slot, i] : written_) {
    const int64_t allowance = state_on_host ? state.layout.header(state.slot(slot)).allowance
                                            : int64_t{state.layout.max_rollback};
    throw_if(check_rollback(i, counts.ints()[i], allowance));
  }
  std::erase_if(written_, [&](const Named& named) { return counts.ints()[named.second] == 0; });
}

void check_row_ids(const Tensor& row_ids, int64_t table_rows) {
  if (on_device(row_ids)) return;
  const IntArray ids = row_ids.ints();
  for (int64_t i = 0, count = row_ids.elements(); i < count; ++i) {
    if (const Fault fault = check_row_id(i, ids[i], table_rows)) throw_if(fault);
  }
}

}  // namespace engram
