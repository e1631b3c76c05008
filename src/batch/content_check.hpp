// The host's side of checks.hpp: finding faults before a call starts.
#pragma once

#include <span>

#include "batch/arguments.hpp"
#include "batch/checks.hpp"
#include "device/lease.hpp"

namespace engram {

/// One slot that a call writes: it becomes slot `source` after `tokens` more tokens.
struct SlotWrite {
  int64_t slot;
  int64_t index;        // in the array that names it; for a batch, written_slot()'s
  int64_t source = -1;  // -1 for a new sequence
  int64_t tokens = 0;   // negative for a rollback
};

/// Checks the contents of contiguous arrays, as far as they are on the host; a GPU checks the rest.
class ContentCheck {
 public:
  /// With room for a call of this many sequences or entries.
  ContentCheck(int64_t entries, Scratch& scratch)
      : written_(scratch.host_array<SlotWrite>(2 * entries)) {}
  ContentCheck() = default;

  /// Checks the arrays of plan_batch's result, and gives it with those arrays on the device.
  Batch stage(Batch batch, const BatchArgs& args, const HashParams& hash, Lease& lease);

  void reset(const StateView& state, const Tensor& slots);
  void fork(const StateView& state, const Tensor& sources, const Tensor& targets);

  /// Checks counts against max_rollback; the slots' own allowances are the caller's to check.
  void rollback(const StateView& state, const Tensor& slots, const Tensor& counts);

  /// The writes of the call checked last, as far as the host knows them.
  std::span<const SlotWrite> written() const { return {written_, count_}; }
  bool knows_all_writes() const { return knows_all_; }

 private:
  /// `batch` has the host's arrays. Those that `unseen` has are on a GPU.
  void check(Batch batch, const Batch& unseen, const HashParams& hash, bool sees_state);
  void collect_writes(const Batch& batch);
  void collect(const StateView& state, FaultKind kind, const Tensor& slots, IntArray paired);

  /// Two entries of written_ with the same slot, the earlier first; null if all differ.
  const SlotWrite* find_repeat();

  SlotWrite* written_ = nullptr;
  size_t count_ = 0;
  bool knows_all_ = false;
};

}  // namespace engram
