#include "backends/webgpu/hash/plan.hpp"

#include <algorithm>

#include "backends/webgpu/fault_flag.hpp"
#include "backends/webgpu/hash/slots.hpp"

namespace engram::webgpu {

void Plan::start(Commands& commands) const {
  commands.device().fit("the call's list of sequences and tokens", bytes());
  commands.clear(words_, 4 * records_at());
}

Dispatch Plan::kernel(Commands& commands, std::string_view name,
                      std::initializer_list<Choice> choices) const {
  static_assert(std::tuple_size_v<Vec4> == kMaxSkippedIds);
  Vec4 skipped_ids = vec4(kNoToken, kNoToken, kNoToken, kNoToken);
  std::ranges::copy(hash_.skipped_ids, skipped_ids.begin());
  return commands.kernel(name, choices)
      .set_words("skipped_ids", skipped_ids)
      .bind("plan", words_, bytes())
      .set("tokens", tokens_)
      .set("sequences", sequences_)
      .set("order", hash_.order())
      .set("records_at", records_at())
      .set("record_words", record_words())
      .set("tokens_at", tokens_at());
}

Dispatch Plan::checking_kernel(Commands& commands, std::string_view name) const {
  return kernel(commands, name).bind("faults", faults_, sizeof(FaultWords));
}

Dispatch Plan::claiming_kernel(Commands& commands, std::string_view name,
                               const StateView& state) const {
  return checking_kernel(commands, name)
      .set("slot_count", state.slots)
      .set("null_slot", state.null_slot);
}

void Plan::find_repeats(Commands& commands, FaultKind copy_fault) const {
  checking_kernel(commands, "hash/repeats")
      .set("copy_fault", static_cast<int64_t>(copy_fault))
      .run_threads(2 * sequences_);
}

void Plan::check_batch(Commands& commands, const Batch& batch) const {
  const int64_t sequences = batch.sequences;
  start(commands);
  if (batch.cu_seqlens) {
    checking_kernel(commands, "hash/offsets")
        .bind("offsets", batch.cu_seqlens, sequences + 1)
        .run_threads(sequences + 1);
  }
  claiming_kernel(commands, "hash/sequences", batch.state)
      .bind("offsets", batch.cu_seqlens, sequences + 1)
      .bind("slots", batch.slots, sequences)
      .bind("has_state", batch.has_state, sequences)
      .bind("past_ids", batch.past_ids, sequences * (hash_.order() - 1))
      .bind("snapshot_targets", batch.snapshot_targets, sequences)
      .bind("snapshot_offsets", batch.snapshot_offsets, sequences)
      .set("stateful", static_cast<bool>(batch.state))
      .set("vocab_size", hash_.vocab_size)
      .run_threads(sequences);
  if (batch.slots || batch.snapshot_targets) find_repeats(commands, FaultKind::kSnapshotRepeated);
  checking_kernel(commands, "hash/tokens")
      .bind("ids", batch.input_ids, batch.tokens)
      .bind("mask", batch.mask, batch.tokens)
      .set("vocab_size", hash_.vocab_size)
      .run_threads(batch.tokens);
  read_history(commands, batch, false);
}

void Plan::read_history(Commands& commands, const Batch& batch, bool verify) const {
  if (!batch.state) return;
  Dispatch history = checking_kernel(commands, "hash/history");
  history.set("vocab_size", hash_.vocab_size)
      .set("has_past_ids", static_cast<bool>(batch.past_ids))
      .set("verify", verify);
  if (!verify) history.bind("past_lengths", batch.past_lengths, sequences_);
  for_each_state_window(commands, history, batch.state, [&] { history.run_threads(sequences_); });
}

void Plan::check_edit(Commands& commands, const SlotEdit& edit, IntArray sources,
                      FaultKind repeat_fault) const {
  start(commands);
  const FaultKind slot_fault = sources ? FaultKind::kTargetRange : FaultKind::kSlotRange;
  claiming_kernel(commands, "mixer/edits", edit.state)
      .bind("slots", edit.slots, edit.count)
      .bind("sources", sources, edit.count)
      .set("slot_fault", static_cast<int64_t>(slot_fault))
      .set("source_fault", static_cast<int64_t>(FaultKind::kSourceRange))
      .run_threads(edit.count);
  if (repeat_fault != FaultKind::kNone) find_repeats(commands, repeat_fault);
}

}  // namespace engram::webgpu
