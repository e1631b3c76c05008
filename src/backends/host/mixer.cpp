#include "backends/host/mixer.hpp"

#include <algorithm>

#include "base/threads.hpp"
#include "batch/checks.hpp"

namespace engram {
namespace {

void reset_slots(const SlotEdit& edit) {
  for (int64_t i = 0; i < edit.count; ++i) {
    if (edit.state.skips(edit.slots[i])) continue;
    memset(edit.state.slot(edit.slots[i]), 0, edit.state.layout.bytes());
  }
}

void fork_slots(const SlotEdit& edit, Scratch& scratch, Queue queue) {
  const StateView& state = edit.state;
  const int64_t bytes = state.layout.bytes();
  auto* copies = scratch.host_array<uint8_t>(edit.count * bytes);
  const auto for_each_pair = [&](const auto& body) {
    parallel_ranges(queue.threads, edit.count, (1 << 18) / bytes, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (!state.skips(edit.slots[i]) && !state.skips(edit.with[i])) body(i, copies + i * bytes);
      }
    });
  };
  for_each_pair([&](int64_t i, uint8_t* copy) { memcpy(copy, state.slot(edit.with[i]), bytes); });
  for_each_pair([&](int64_t i, uint8_t* copy) { memcpy(state.slot(edit.slots[i]), copy, bytes); });
}

void roll_slots_back(const SlotEdit& edit) {
  const SlotLayout& layout = edit.state.layout;
  for (int64_t i = 0; i < edit.count; ++i) {
    if (edit.state.skips(edit.slots[i]) || edit.with[i] == 0) continue;
    uint8_t* slot = edit.state.slot(edit.slots[i]);
    store(slot, layout.advanced(SlotLayout::header(slot), -edit.with[i]));
  }
}

}  // namespace

// A position has the same ring index before and after, so history that stays needs no move.
void HostMixerKernels::write_slot(const Batch& batch, const Sequence& sequence,
                                  const ConvInputs& inputs, int64_t count, uint8_t* target) const {
  const SlotLayout& layout = batch.state.layout;
  if (count < layout.length && target != sequence.history) {
    if (sequence.history == nullptr) {
      memset(target, 0, layout.bytes());
    } else {
      memcpy(target, sequence.history, layout.bytes());
    }
  }
  for (int64_t position = count - layout.length; position < count; ++position) {
    const int32_t index = layout.index(sequence.header.head, position);
    SlotLayout::set_token(target, index, token_at(batch, hash_.params(), sequence, position));
    if (position < 0 || layout.value_bytes == 0) continue;
    const int64_t entry = sequence.begin + position - inputs.first_token;
    memcpy(target + layout.scales_at(index), inputs.scales + entry * constants_.shape.streams,
           layout.scale_bytes);
    memcpy(target + layout.value_at(index), inputs.values + entry * inputs.value_stride,
           layout.value_bytes);
  }
  store(target, layout.advanced(sequence.header, count));
}

void HostMixerKernels::commit(const Batch& batch, const Sequence& sequence,
                              const ConvInputs& inputs, int64_t range_begin,
                              int64_t range_end) const {
  if (!batch.state) return;
  const auto write_cut = [&](int64_t count, int64_t slot) {
    const int64_t token = sequence.begin + std::max<int64_t>(count - 1, 0);
    if (token < range_begin || token >= range_end) return;
    write_slot(batch, sequence, inputs, count, batch.state.slot(slot));
  };
  if (const int64_t slot = snapshot_slot(batch, sequence); slot >= 0) {
    write_cut(batch.snapshot_offsets[sequence.index], slot);
  }
  write_cut(sequence.length(), sequence.slot);
}

void HostMixerKernels::begin_prefetch(const MixerCall& /*given*/, const ArrayCopies& copies,
                                      Queue /*queue*/) const {
  for (const ArrayCopy& copy : copies) {
    if (copy.bytes > 0) memcpy(copy.to.as<void>(), copy.from.as<void>(), copy.bytes);
  }
}

void HostMixerKernels::edit(const SlotEdit& edit, Scratch& scratch, Queue queue) const {
  switch (edit.kind) {
    case SlotEdit::Kind::kReset: return reset_slots(edit);
    case SlotEdit::Kind::kFork: return fork_slots(edit, scratch, queue);
    case SlotEdit::Kind::kRollback: return roll_slots_back(edit);
  }
}

}  // namespace engram
