#pragma once

#include <vector>

#include "batch/content_check.hpp"

namespace engram {

/// What the host knows of the writes to a state, so that it can refuse a stale prefetch or too long
/// a rollback without waiting for the device in a good call. Each record is kept only from when it
/// is asked for, so a state that is made for one call costs nothing for its other slots.
class WriteLog {
 public:
  /// For slots that are all new.
  void follow_allowances(int64_t slots, int32_t max_rollback) {
    max_rollback_ = max_rollback;
    allowances_.resize(slots);
    next_.reserve(slots);  // a call is noted after its write, when it may no longer fail
  }

  /// From now on the state may be written where the host does not see it.
  void forget_allowances() { allowances_ = {}; }

  /// A time for written_since().
  uint64_t start_clock(int64_t slots) {
    written_at_.resize(slots);
    return clock_;
  }

  void note(std::span<const SlotWrite> writes) {
    ++clock_;
    if (!written_at_.empty()) {
      for (const SlotWrite& write : writes) written_at_[write.slot] = clock_;
    }
    if (allowances_.empty()) return;
    next_.clear();  // every source is read before any slot is written
    for (const SlotWrite& write : writes) {
      const int64_t before = write.source < 0 ? 0 : allowances_[write.source];
      next_.push_back(static_cast<int32_t>(clamp(before + write.tokens, 0, max_rollback_)));
    }
    for (size_t i = 0; i < writes.size(); ++i) allowances_[writes[i].slot] = next_[i];
  }

  bool written_since(int64_t slot, uint64_t clock) const { return written_at_[slot] > clock; }

  /// A hint: a sequence that failed on a GPU has made no write.
  bool seems_to_allow(int64_t slot, int64_t count) const {
    return allowances_.empty() || count <= allowances_[slot];
  }

 private:
  int32_t max_rollback_ = 0;
  uint64_t clock_ = 0;
  std::vector<uint64_t> written_at_;
  std::vector<int32_t> allowances_;
  std::vector<int32_t> next_;
};

}  // namespace engram
