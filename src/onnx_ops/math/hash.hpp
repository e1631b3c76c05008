// NGramHashMapping and VarlenNGramHashMapping.
#pragma once

#include "base/ngram_hash.hpp"
#include "onnx_ops/math/spans.hpp"

namespace engram {

/// "Ids" are all int32 or all int64. `history` is order - 1, and `heads` is history times
/// heads_per_order.
struct HashOp {
  Spans spans;
  int32_t order = 0;
  int32_t heads_per_order = 0;
  int32_t id_bytes = 0;
  int32_t capacity = 0;       // of state_update; 0 without it
  bool reset_on_eos = false;  // only with `eos`
  int64_t pad_id = 0;         // fits the id type

  IntArray ids;            // [tokens] ids
  IntArray multipliers;    // [at least order] ids
  IntArray sizes;          // [heads] ids
  IntArray head_offsets;   // [heads] ids, optional
  IntArray eos;            // [1] id, optional
  IntArray past_ids;       // [sequences, history] ids, optional
  IntArray segments;       // [tokens] int32, optional
  IntArray past_segments;  // [sequences, history] int32, optional, only with `segments`
  IntArray capture_count;  // [sequences] int32, exactly with state_update

  Address hash_ids;          // [tokens, heads] ids
  Address present_ids;       // [sequences, history] ids, optional; may be past_ids
  Address present_segments;  // like past_segments and may be it; optional, only with `segments`
  Address state_update;      // [sequences, capacity, history] ids, optional

  ENGRAM_HD int32_t history() const { return order - 1; }
  ENGRAM_HD int32_t heads() const { return history() * heads_per_order; }
  ENGRAM_HD int64_t fill() const { return eos ? eos[0] : pad_id; }

  /// Divides, so keep the result. The clamp only keeps a replayed graph from dividing by zero.
  ENGRAM_HD HeadRange head(int32_t j) const {
    return HeadRange::of(sizes[j] > 0 ? sizes[j] : 1, head_offsets ? head_offsets[j] : 0);
  }

  /// Positions count from the sequence's start, and go back to -history.
  ENGRAM_HD int64_t token_at(const Span& s, int64_t position) const {
    if (position >= 0) return ids[s.begin + position];
    return past_ids ? past_ids[(s.index + 1) * history() + position] : fill();
  }

  ENGRAM_HD int64_t segment_at(const Span& s, int64_t position) const {
    if (position >= 0) return segments[s.begin + position];
    return past_segments ? past_segments[(s.index + 1) * history() + position] : segments[s.begin];
  }

  /// Wraps in the id type.
  ENGRAM_HD void store_id(Address array, int64_t i, int64_t id) const {
    if (id_bytes == 8) {
      array.as<int64_t>()[i] = id;
    } else {
      array.as<int32_t>()[i] = static_cast<int32_t>(id);
    }
  }
};

/// The mix of the n-gram that ends at one position, grown towards older tokens.
struct OpNGram {
  int64_t mix = 0;  // wrapped in the id type, with its sign
  int32_t order = 0;
  bool cut = false;

  ENGRAM_HD void extend(const HashOp& op, const Span& s, int64_t position) {
    const int64_t at = position - order;
    const int64_t token = op.token_at(s, at);
    if (order > 0) {
      cut = cut || (op.reset_on_eos && token == op.eos[0]) ||
            (op.segments && op.segment_at(s, at) != op.segment_at(s, at + 1));
    }
    mix = mix_token(mix, cut ? op.fill() : token, op.multipliers[order++]);
    if (op.id_bytes == 4) mix = static_cast<int32_t>(mix);
  }
};

/// The mix that head j of a position takes: its id is op.head(j).row() of this.
ENGRAM_HD int64_t mix_of_head(const HashOp& op, const Span& s, int64_t position, int32_t j) {
  OpNGram ngram;
  while (ngram.order < j / op.heads_per_order + 2) ngram.extend(op, s, position);
  return ngram.mix;
}

/// All of one sequence's results but hash_ids, which must be complete: this may overwrite the past.
/// It goes from old to new, so each entry of the past is read before it is written.
ENGRAM_HD void write_hash_state(const HashOp& op, const Span& s) {
  const int32_t history = op.history();
  const int64_t captured = op.state_update ? captured_tokens(op.capture_count, op.capacity, s) : 0;
  for (int32_t i = 0; i < op.capacity; ++i) {
    for (int32_t k = 0; k < history; ++k) {
      op.store_id(op.state_update, (s.index * op.capacity + i) * history + k,
                  i < captured ? op.token_at(s, i + 1 - history + k) : op.pad_id);
    }
  }
  for (int32_t k = 0; k < history; ++k) {
    const int64_t at = s.index * history + k;
    const int64_t position = s.length - history + k;
    if (op.present_ids) op.store_id(op.present_ids, at, op.token_at(s, position));
    if (op.present_segments) {
      op.present_segments.as<int32_t>()[at] = static_cast<int32_t>(op.segment_at(s, position));
    }
  }
}

/// In place of write_hash_state for sequence b when an offset is bad. hash_ids are then all 0.
ENGRAM_HD void pad_hash_state(const HashOp& op, int64_t b) {
  const int64_t entries = int64_t{op.capacity} * op.history();
  for (int64_t i = 0; i < entries; ++i) op.store_id(op.state_update, b * entries + i, op.pad_id);
  for (int64_t at = b * op.history(); at < (b + 1) * op.history(); ++at) {
    if (op.present_ids) op.store_id(op.present_ids, at, op.fill());
    if (op.present_segments) op.present_segments.as<int32_t>()[at] = 0;
  }
}

}  // namespace engram
