// The sequences of one layer call, and the table rows of their tokens.
//
// A GPU runs these functions before anyone has checked the arrays' contents, so they stay inside
// the arrays whatever those hold. batch/fault.hpp says what is wrong with them.
#pragma once

#include "base/ngram_hash.hpp"
#include "batch/slot.hpp"

namespace engram {

/// The row id of a token that passes through. It reads as zeros.
constexpr int64_t kNoRow = -1;

struct Batch {
  int64_t tokens = 0;
  int64_t sequences = 0;
  IntArray ids;               // [tokens]
  IntArray offsets;           // [sequences + 1]; absent: all have tokens / sequences tokens
  IntArray slots;             // [sequences]; absent: sequence b has slot b
  IntArray mask;              // [tokens], optional
  IntArray has_state;         // [sequences], optional
  IntArray past_ids;          // [sequences, order - 1], optional
  IntArray snapshot_targets;  // [sequences], optional
  IntArray snapshot_offsets;  // [sequences], with snapshot_targets
  StateView state;
};

struct HashParams {
  int32_t order = 0;
  int32_t heads_per_order = 0;
  int64_t vocab_size = 0;
  int64_t eos = kNoToken;  // a raw id that cuts off itself and all that is older, for later tokens
  int64_t fill = 0;        // stands for a token that is missing, masked or cut off; already mapped
  bool mask_cuts_own_history = false;
  const int64_t* multipliers = nullptr;  // [order]
  const HeadRange* heads = nullptr;      // [(order - 1) * heads_per_order]
  const int32_t* token_map = nullptr;    // [vocab_size], optional
};

struct Sequence {
  int64_t index = 0;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t slot = -1;
  bool live = false;                 // false if it is empty or passes through
  const uint8_t* history = nullptr;  // its slot's bytes; null if it starts anew
  SlotHeader header = {0, 0};

  ENGRAM_HD int64_t length() const { return end - begin; }
};

/// Sequence b's tokens and slot number, without a look into the state.
ENGRAM_HD Sequence sequence_span(const Batch& batch, int64_t b) {
  Sequence s;
  s.index = b;
  if (b >= batch.sequences) return s;
  if (batch.offsets) {
    s.begin = clamp(batch.offsets[b], 0, batch.tokens);
    s.end = clamp(batch.offsets[b + 1], s.begin, batch.tokens);
  } else {
    s.begin = b * (batch.tokens / batch.sequences);
    s.end = s.begin + batch.tokens / batch.sequences;
  }
  s.slot = batch.slots ? batch.slots[b] : b;
  s.live = s.end > s.begin && (!batch.state || batch.state.holds(s.slot));
  return s;
}

ENGRAM_HD Sequence with_header(const Batch& batch, Sequence s) {
  if (s.live && batch.state && (!batch.has_state || batch.has_state[s.index] != 0)) {
    s.history = batch.state.slot(s.slot);
    s.header = batch.state.layout.header(s.history);
  }
  return s;
}

ENGRAM_HD Sequence sequence_at(const Batch& batch, int64_t b) {
  return with_header(batch, sequence_span(batch, b));
}

/// The index of the sequence that holds a token; batch.sequences after the last offset.
ENGRAM_HD int64_t sequence_index_of(const Batch& batch, int64_t token) {
  if (!batch.offsets) return token / (batch.tokens / batch.sequences);
  return span_holding(batch.offsets, batch.sequences, token);
}

/// The sequence that holds a token. It is not live if the token passes through.
ENGRAM_HD Sequence sequence_of(const Batch& batch, int64_t token) {
  Sequence s = sequence_at(batch, sequence_index_of(batch, token));
  s.live = s.live && token >= s.begin && token < s.end;
  return s;
}

ENGRAM_HD bool is_masked(const Batch& batch, int64_t token) {
  return batch.mask && batch.mask[token] == 0;
}

/// The raw id at a position of a live sequence, or kNoToken. Negative positions are its history.
ENGRAM_HD int64_t token_at(const Batch& batch, const HashParams& hash, const Sequence& s,
                           int64_t position) {
  int64_t id = kNoToken;
  if (position >= 0) {
    if (!is_masked(batch, s.begin + position)) id = batch.ids[s.begin + position];
  } else if (batch.past_ids && position > -hash.order) {
    id = batch.past_ids[(s.index + 1) * (hash.order - 1) + position];
  } else if (s.history != nullptr) {
    id = SlotLayout::token(s.history, batch.state.layout.index(s.header.head, position));
  }
  return id >= 0 && id < hash.vocab_size ? id : kNoToken;
}

/// The mix of an n-gram that grows towards older tokens.
struct NGram {
  int64_t mix = 0;
  int32_t order = 0;
  bool cut = false;

  /// `id` is the raw token `order` places back, or kNoToken.
  ENGRAM_HD void extend(const HashParams& hash, int64_t id) {
    const bool absent = id == kNoToken;
    cut = cut || (order == 0 ? absent && hash.mask_cuts_own_history : absent || id == hash.eos);
    int64_t token = hash.fill;
    if (!cut && !absent) token = hash.token_map != nullptr ? hash.token_map[id] : id;
    mix = mix_token(mix, token, hash.multipliers[order++]);
  }
};

/// The table row of one head of a token in a live sequence.
ENGRAM_HD int64_t row_id_of(const Batch& batch, const HashParams& hash, const Sequence& s,
                            int64_t token, int32_t head) {
  NGram ngram;
  const int32_t order = head / hash.heads_per_order + 2;
  for (int32_t k = 0; k < order; ++k) {
    ngram.extend(hash, token_at(batch, hash, s, token - s.begin - k));
  }
  return hash.heads[head].row(ngram.mix);
}

/// Changes when a write to the slot could change the rows of the sequence's next tokens.
ENGRAM_HD uint32_t slot_stamp(const Batch& batch, const HashParams& hash, const Sequence& s) {
  uint32_t stamp = s.header.head * 65537 + s.header.allowance;
  for (int32_t k = 1; s.live && k < hash.order; ++k) {
    stamp = stamp * 0x9E3779B1 + static_cast<uint32_t>(token_at(batch, hash, s, -k));
  }
  return stamp;
}

}  // namespace engram
