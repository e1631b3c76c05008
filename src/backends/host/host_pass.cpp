#include "backends/host/host_pass.hpp"

#include <algorithm>

#include "base/threads.hpp"

namespace engram {

void HostPass::hash_tokens(const Batch& batch, int64_t begin, int64_t end, int64_t* row_ids) const {
  const int32_t heads = layer_.shape.heads();
  Sequence sequence;
  for (int64_t t = begin; t < end; ++t, row_ids += heads) {
    if (t >= sequence.end) sequence = sequence_of(batch, t);
    if (!sequence.live) {
      std::fill_n(row_ids, heads, kNoRow);
      continue;
    }
    const int64_t position = t - sequence.begin;
    NGram ngram;
    ngram.extend(hash_, token_at(batch, hash_, sequence, position));
    for (int32_t head = 0; head < heads;) {
      ngram.extend(hash_, token_at(batch, hash_, sequence, position - ngram.order));
      for (int32_t h = 0; h < hash_.heads_per_order; ++h, ++head) {
        row_ids[head] = hash_.heads[head].row(ngram.mix);
      }
    }
  }
}

void HostPass::hash(const Batch& batch, Address row_ids, Queue queue) {
  parallel_ranges(queue.threads, batch.tokens, 512, [&](int64_t begin, int64_t end) {
    hash_tokens(batch, begin, end, row_ids.as<int64_t>() + begin * layer_.shape.heads());
  });
}

// A position has the same ring index before and after, so history that stays needs no move.
void HostPass::write_slot(const Batch& batch, const Sequence& sequence, const ConvInputs& inputs,
                          int64_t count, uint8_t* target) const {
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
    SlotLayout::set_token(target, index, token_at(batch, hash_, sequence, position));
    if (position < 0 || layout.value_bytes == 0) continue;
    const int64_t entry = sequence.begin + position - inputs.first_token;
    memcpy(target + layout.scales_at(index), inputs.scales + entry * layer_.shape.streams,
           layout.scale_bytes);
    memcpy(target + layout.value_at(index), inputs.values + entry * inputs.value_stride,
           layout.value_bytes);
  }
  store(target, layout.advanced(sequence.header, count));
}

void HostPass::commit(const Batch& batch, const Sequence& sequence, const ConvInputs& inputs,
                      int64_t range_begin, int64_t range_end) const {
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

void HostPass::reset(const SlotEdit& edit, Queue /*queue*/) {
  for (int64_t i = 0; i < edit.count; ++i) {
    if (edit.state.skips(edit.slots[i])) continue;
    memset(edit.state.slot(edit.slots[i]), 0, edit.state.layout.bytes());
  }
}

void HostPass::fork(const SlotEdit& edit, Queue queue) {
  const StateView& state = edit.state;
  const int64_t bytes = state.layout.bytes();
  auto* copies = fork_sources_.reserve_host(edit.count * bytes).as<uint8_t>();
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

void HostPass::rollback(const SlotEdit& edit, Queue /*queue*/) {
  const SlotLayout& layout = edit.state.layout;
  for (int64_t i = 0; i < edit.count; ++i) {
    if (edit.state.skips(edit.slots[i])) continue;
    uint8_t* slot = edit.state.slot(edit.slots[i]);
    store(slot, layout.advanced(layout.header(slot), -edit.with[i]));
  }
}

}  // namespace engram
