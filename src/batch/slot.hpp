// The bytes of one sequence's state.
//
// A slot is a header and three rings of one length: tokens, norm scales and values. The token at
// position p, counted from the start of the next call, has ring index (head + p) mod length, so
// history has negative positions and a rollback only moves the head. A header of zeros is a new
// sequence. One that is neither that nor tagged by this layout is refused.
#pragma once

#include "base/dtype.hpp"
#include "base/ngram_hash.hpp"

namespace engram {

/// The count of a slot that was restored from a state saved without one.
constexpr int64_t kUnknownCount = INT32_MAX;

struct SlotHeader {
  uint16_t head;
  uint16_t allowance;  // tokens that may still be rolled back
  uint32_t count;      // tokens so far
  uint32_t tag;        // of the layout that wrote it

  /// A new sequence, whatever the rings hold.
  ENGRAM_HD bool is_blank() const { return tag == 0; }
};

struct SlotLayout {
  int32_t length = 1;  // entries in each ring: the history that a token needs, plus max_rollback
  int32_t max_rollback = 0;
  int32_t scale_bytes = 0;  // of an entry: a float32 for each stream; 0 without a convolution
  int32_t value_bytes = 0;  // of an entry: a value in the layer's dtype; 0 without a convolution
  uint32_t tag = 1;  // tells these slots from another layer's, dtype's or max_rollback's; never 0

  /// The entry `back` places before another, for at most a ring's length.
  ENGRAM_HD int32_t before(int32_t index, int32_t back) const {
    return index - back + (index < back ? length : 0);
  }

  ENGRAM_HD int32_t index(uint32_t head, int64_t position) const {
    int64_t sum = head + position;
    // Decoding stays within one turn, and a GPU takes a hundred instructions to divide.
    if (sum < -length || sum >= int64_t{2} * length) sum %= length;
    const auto i = static_cast<int32_t>(sum);
    return i + (i < 0 ? length : 0) - (i >= length ? length : 0);
  }

  /// A token is stored as an int32, plus 1, so that zero is kNoToken.
  ENGRAM_HD static int64_t token_at(int64_t index) {
    return int64_t{sizeof(SlotHeader)} + 4 * index;
  }
  ENGRAM_HD int64_t scales_at(int64_t index) const {
    return token_at(length) + index * scale_bytes;
  }
  ENGRAM_HD int64_t value_at(int64_t index) const {
    return round_up(scales_at(length), 16) + index * value_bytes;
  }
  ENGRAM_HD int64_t bytes() const { return round_up(value_at(length), 16); }

  ENGRAM_HD static SlotHeader header(const uint8_t* slot) { return load<SlotHeader>(slot); }

  /// Whether the header is all zeros, or one that this layout can have written.
  ENGRAM_HD bool accepts(const SlotHeader& header) const {
    if (header.is_blank()) return (header.head | header.allowance | header.count) == 0;
    return header.tag == tag && header.head < length && header.allowance <= max_rollback &&
           header.allowance <= header.count && header.count <= kUnknownCount;
  }

  /// The header after `count` more tokens; a negative count is a rollback.
  ENGRAM_HD SlotHeader advanced(const SlotHeader& from, int64_t count) const {
    const int64_t total = clamp(from.count + count, 0, kUnknownCount);
    return {static_cast<uint16_t>(index(from.head, count)),
            static_cast<uint16_t>(clamp(from.allowance + count, 0, max_rollback)),
            static_cast<uint32_t>(from.count == kUnknownCount ? kUnknownCount : total), tag};
  }

  ENGRAM_HD static int64_t token(const uint8_t* slot, int32_t index) {
    return int64_t{load<int32_t>(slot + token_at(index))} - 1;
  }
  ENGRAM_HD static void set_token(uint8_t* slot, int32_t index, int64_t token) {
    store(slot + token_at(index), static_cast<int32_t>(token + 1));
  }
};

/// The slots of one state, in the device's memory, at any alignment.
struct StateView {
  Address data;  // absent when a call has no state
  int64_t stride = 0;
  int64_t slots = 0;
  int64_t null_slot = -1;
  SlotLayout layout;

  ENGRAM_HD explicit operator bool() const { return static_cast<bool>(data); }
  ENGRAM_HD bool skips(int64_t slot) const { return slot < 0 || slot == null_slot; }
  ENGRAM_HD bool holds(int64_t slot) const { return !skips(slot) && slot < slots; }
  ENGRAM_HD uint8_t* slot(int64_t number) const { return data.as<uint8_t>() + number * stride; }
};

}  // namespace engram
