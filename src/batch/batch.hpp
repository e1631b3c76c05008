// The sequences of one layer call, and the table rows of their tokens.
//
// A GPU runs these functions before anyone has checked the arrays' contents, so they stay inside
// the arrays whatever those hold. batch/checks.hpp says what is wrong with them.
#pragma once

#include <array>

#include "base/ngram_hash.hpp"
#include "batch/slot.hpp"
#include "device/fault.hpp"
#include "engram/batch.h"

namespace engram {

/// The flat arrays of engram/batch.h, in the device's memory. All but input_ids may be absent.
struct Batch {
  int64_t tokens = 0;
  int64_t sequences = 0;
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is the name that is declared
#define ENGRAM_ARRAY(name, ...) IntArray name;
  ENGRAM_BATCH_FIELDS(ENGRAM_ARRAY, ENGRAM_BATCH_SKIP, ENGRAM_BATCH_SKIP)
#undef ENGRAM_ARRAY
  StateView state;

  // HashDescription's, here so that every kernel that asks is_masked() has them.
  int32_t skipped_count = 0;
  int32_t skipped_ids[kMaxSkippedIds] = {};
};

/// A copy of one array of a batch.
struct ArrayCopy {
  Address to;
  Address from;
  int64_t bytes = 0;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): the terms of a sum
#define ENGRAM_ONE(...) +1
using ArrayCopies =
    std::array<ArrayCopy, 0 ENGRAM_BATCH_FIELDS(ENGRAM_ONE, ENGRAM_BATCH_SKIP, ENGRAM_BATCH_SKIP)>;
#undef ENGRAM_ONE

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
  const uint8_t* history = nullptr;  // its slot's bytes; null if it starts anew
  SlotHeader header = {};            // where it goes on, after any rollback to its past length
  bool live = false;                 // false if it is empty or passes through
  bool reads_slot = false;           // what it starts from depends on its slot, blank or not

  ENGRAM_HD int64_t length() const { return end - begin; }
};

/// Sequence b's tokens and slot number, without a look into the state.
ENGRAM_HD Sequence sequence_span(const Batch& batch, int64_t b) {
  Sequence s;
  s.index = b;
  if (b >= batch.sequences) return s;
  if (batch.cu_seqlens) {
    s.begin = clamp(batch.cu_seqlens[b], 0, batch.tokens);
    s.end = clamp(batch.cu_seqlens[b + 1], s.begin, batch.tokens);
  } else {
    s.begin = b * (batch.tokens / batch.sequences);
    s.end = s.begin + batch.tokens / batch.sequences;
  }
  s.slot = batch.slots ? batch.slots[b] : b;
  s.live = s.end > s.begin && (!batch.state || batch.state.holds(s.slot));
  return s;
}

/// Finds where a sequence goes on. One whose slot or past length is at fault starts anew.
ENGRAM_HD Fault read_header(const Batch& batch, Sequence& s) {
  if (!s.live || !batch.state) return {};
  const int64_t past = batch.past_lengths ? batch.past_lengths[s.index] : 0;
  if (past < 0 || past >= kUnknownCount) {
    return {FaultKind::kPastLengthRange, s.index, past, kUnknownCount - 1};
  }
  s.header.count = static_cast<uint32_t>(past);
  s.reads_slot =
      (!batch.has_state || batch.has_state[s.index] != 0) && (!batch.past_lengths || past > 0);
  if (!s.reads_slot) return {};

  const SlotLayout& layout = batch.state.layout;
  const uint8_t* slot = batch.state.slot(s.slot);
  SlotHeader header = SlotLayout::header(slot);
  if (!layout.accepts(header)) return {FaultKind::kForeignSlot, s.index, s.slot};
  if (batch.past_lengths && header.count != past) {
    const int64_t back = header.count == kUnknownCount ? 0 : header.count - past;
    if (back < 0) return {FaultKind::kPastLengthAhead, s.index, past, header.count};
    if (back > header.allowance) {
      return {FaultKind::kPastLengthBehind, s.index, past, header.count - header.allowance};
    }
    header = layout.advanced(header, -back);
    header.count = s.header.count;
    header.allowance = static_cast<uint16_t>(clamp(header.allowance, 0, past));
  }
  s.header = header;
  if (!header.is_blank()) s.history = slot;
  return {};
}

ENGRAM_HD Sequence with_header(const Batch& batch, Sequence s) {
  read_header(batch, s);
  return s;
}

ENGRAM_HD Sequence sequence_at(const Batch& batch, int64_t b) {
  return with_header(batch, sequence_span(batch, b));
}

/// The index of the sequence that holds a token; batch.sequences after the last offset.
ENGRAM_HD int64_t sequence_index_of(const Batch& batch, int64_t token) {
  if (!batch.cu_seqlens) return token / (batch.tokens / batch.sequences);
  return span_holding(batch.cu_seqlens, batch.sequences, token);
}

/// The sequence that holds a token. It is not live if the token passes through.
ENGRAM_HD Sequence sequence_of(const Batch& batch, int64_t token) {
  Sequence s = sequence_at(batch, sequence_index_of(batch, token));
  s.live = s.live && token >= s.begin && token < s.end;
  return s;
}

/// The caller's mask hides it, also from later n-grams.
ENGRAM_HD bool is_hidden(const Batch& batch, int64_t token) {
  return batch.mask && batch.mask[token] == 0;
}

/// Its id is one that has no rows.
ENGRAM_HD bool is_skipped(const Batch& batch, int64_t token) {
  if (batch.skipped_count == 0 || is_hidden(batch, token)) return false;
  const int64_t id = batch.input_ids[token];
  bool found = false;
  for (int i = 0; i < kMaxSkippedIds; ++i) {
    found = found || (i < batch.skipped_count && id == batch.skipped_ids[i]);
  }
  return found;
}

/// Its gate and its value count as zeros.
ENGRAM_HD bool is_masked(const Batch& batch, int64_t token) {
  return is_hidden(batch, token) || is_skipped(batch, token);
}

/// The raw id at a position of a live sequence, or kNoToken. Negative positions are its history.
ENGRAM_HD int64_t token_at(const Batch& batch, const HashParams& hash, const Sequence& s,
                           int64_t position) {
  int64_t id = kNoToken;
  if (position >= 0) {
    if (!is_hidden(batch, s.begin + position)) id = batch.input_ids[s.begin + position];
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
  if (is_skipped(batch, token)) return kNoRow;
  NGram ngram;
  const int32_t order = head / hash.heads_per_order + 2;
  for (int32_t k = 0; k < order; ++k) {
    ngram.extend(hash, token_at(batch, hash, s, token - s.begin - k));
  }
  return hash.heads[head].row(ngram.mix);
}

/// Changes when a write to a slot could change the rows of the next tokens of the sequence that
/// goes on from `from`. A prefetch takes it, and its apply takes it again with the same `from`.
ENGRAM_HD uint32_t slot_stamp(const Batch& batch, const HashParams& hash, const uint8_t* slot,
                              const SlotHeader& from) {
  constexpr uint32_t kMix = 0x9E3779B1;
  const auto stamp_of = [](const SlotHeader& h) {
    return ((h.head * 65537U + h.allowance) * kMix + h.count) * kMix + h.tag;
  };
  uint32_t stamp = stamp_of(SlotLayout::header(slot)) * kMix + stamp_of(from);
  ENGRAM_NO_UNROLL
  for (int32_t back = batch.past_ids ? 0 : hash.order - 1; back > 0; --back) {
    stamp = stamp * kMix + SlotLayout::token(slot, batch.state.layout.before(from.head, back));
  }
  return stamp;
}

}  // namespace engram
