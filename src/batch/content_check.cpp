#include "batch/content_check.hpp"

#include <algorithm>
#include <tuple>

#include "base/error.hpp"

namespace engram {
namespace {

bool on_device(const Tensor& tensor) { return tensor && !tensor.place.is_host(); }

}  // namespace

Batch ContentCheck::stage(Batch batch, const BatchArgs& args, const HashParams& hash,
                          Lease& lease) {
  Batch on_host = batch;
  Batch unseen;
  for (const BatchField& field : kBatchFields) {
    const Tensor& given = args.*field.argument;
    if (!given) continue;
    lease.expect_outside(field.name, given);
    const Tensor dense = lease.staging().make_contiguous(given);
    Batch& side = on_device(dense) ? unseen : on_host;
    side.*field.array = dense.ints();
    batch.*field.array = lease.staging().input(field.name, dense, lease.queue()).ints();
  }
  check(on_host, unseen, hash, lease.context().place().is_host());
  return batch;
}

void ContentCheck::check(Batch batch, const Batch& unseen, const HashParams& hash,
                         bool sees_state) {
  const bool sees_snapshots = !unseen.snapshot_targets && !unseen.snapshot_offsets;
  // A slot's own count decides how far past_lengths rolls it back.
  knows_all_ = !unseen.cu_seqlens && !unseen.slots && !unseen.has_state && sees_snapshots &&
               !unseen.past_lengths && !batch.past_lengths;
  if (unseen.cu_seqlens) return;
  for (int64_t i = 0; batch.cu_seqlens && i <= batch.sequences; ++i)
    throw_if(check_offset(batch, i));
  // Without the slots it is unknown which sequences pass through, with their ids unread.
  if (unseen.slots || batch.tokens == 0) return;
  if (!sees_snapshots) batch.snapshot_targets = {};
  for (int64_t b = 0; b < batch.sequences; ++b) {
    Sequence sequence = sequence_span(batch, b);
    throw_if(check_sequence(batch, hash, sequence));
    if (sees_state) {
      throw_if(read_header(batch, sequence));
    } else if (sequence.live && batch.past_lengths) {
      const int64_t past = batch.past_lengths[b];
      if (past < 0 || past >= kUnknownCount) {
        throw_if({FaultKind::kPastLengthRange, b, past, kUnknownCount - 1});
      }
    }
    if (!sequence.live || unseen.input_ids || unseen.mask) continue;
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
    written_[count_++] = {sequence.slot, b, source, sequence.length()};
    if (const int64_t target = snapshot_slot(batch, sequence); target >= 0) {
      written_[count_++] = {target, batch.sequences + b, source, batch.snapshot_offsets[b]};
    }
  }
  if (const SlotWrite* pair = find_repeat()) {
    throw_if(repeated_slot(batch, pair[0].index, pair[1].index));
  }
}

void ContentCheck::collect(const StateView& state, FaultKind kind, const Tensor& slots,
                           IntArray paired) {
  count_ = 0;
  if (on_device(slots)) return;
  for (int64_t i = 0; i < slots.elements(); ++i) {
    const int64_t slot = slots.ints()[i];
    if (state.skips(slot) || (paired && state.skips(paired[i]))) continue;
    throw_if(check_slot(state, kind, i, slot));
    written_[count_++] = {slot, i};
  }
}

const SlotWrite* ContentCheck::find_repeat() {
  std::sort(written_, written_ + count_, [](const SlotWrite& a, const SlotWrite& b) {
    return std::tie(a.slot, a.index) < std::tie(b.slot, b.index);
  });
  const auto same_slot = [](const SlotWrite& a, const SlotWrite& b) { return a.slot == b.slot; };
  const SlotWrite* pair = std::adjacent_find(written_, written_ + count_, same_slot);
  return pair == written_ + count_ ? nullptr : pair;
}

void ContentCheck::reset(const StateView& state, const Tensor& slots) {
  knows_all_ = !on_device(slots);
  collect(state, FaultKind::kSlotRange, slots, {});
}

void ContentCheck::fork(const StateView& state, const Tensor& sources, const Tensor& targets) {
  knows_all_ = !on_device(sources) && !on_device(targets);
  if (!knows_all_) {
    count_ = 0;
    return;
  }
  collect(state, FaultKind::kSourceRange, sources, targets.ints());
  collect(state, FaultKind::kTargetRange, targets, sources.ints());
  if (const SlotWrite* pair = find_repeat()) {
    throw_if({FaultKind::kTargetRepeated, pair[1].index, pair[1].slot, pair[0].index});
  }
  for (SlotWrite& write : std::span(written_, count_)) write.source = sources.ints()[write.index];
}

void ContentCheck::rollback(const StateView& state, const Tensor& slots, const Tensor& counts) {
  knows_all_ = !on_device(slots) && !on_device(counts);
  collect(state, FaultKind::kSlotRange, slots, {});
  if (const SlotWrite* pair = find_repeat()) {
    throw_if({FaultKind::kSlotRepeated, pair[1].index, pair[1].slot, pair[0].index});
  }
  if (!knows_all_) {
    count_ = 0;
    return;
  }
  for (SlotWrite& write : std::span(written_, count_)) {
    const int64_t count = counts.ints()[write.index];
    if (count < 0 || count > state.layout.max_rollback) {
      bad_value(
          "counts: entry {} is {}, but a rollback must be from 0 to the state's max_rollback of {}",
          write.index, count, state.layout.max_rollback);
    }
    write.source = write.slot;
    write.tokens = -count;
  }
  const auto moves_nothing = [](const SlotWrite& write) { return write.tokens == 0; };
  count_ = std::remove_if(written_, written_ + count_, moves_nothing) - written_;
}

}  // namespace engram
