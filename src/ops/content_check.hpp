// The host's side of batch/fault.hpp: finding faults before a call starts, and wording them.
#pragma once

#include <span>
#include <vector>

#include "ops/layer_plan.hpp"

namespace engram {

/// Throws the fault, if it is one, as ENGRAM_ERROR_VALUE.
void throw_if(const Fault& fault);

/// One slot that a call writes: it becomes slot `source` after `tokens` more tokens.
struct SlotWrite {
  int64_t slot;
  int64_t index;        // in the array that names it; for a batch, written_slot()'s
  int64_t source = -1;  // -1 for a new sequence
  int64_t tokens = 0;   // negative for a rollback
};

/// Checks the contents of contiguous arrays, as far as they are on the host; a GPU checks the rest.
/// It keeps its memory from one call to the next.
class ContentCheck {
 public:
  /// Makes room for a batch in which this many sequences are not empty.
  void reserve(int64_t sequences) { written_.reserve(2 * sequences); }

  /// `batch` is plan_batch's result for `args`.
  void batch(Batch batch, const BatchArgs& args, const HashParams& hash);

  void reset(const StateView& state, const Tensor& slots);
  void fork(const StateView& state, const Tensor& sources, const Tensor& targets);

  /// Checks counts against max_rollback; the slots' own allowances are the caller's to check.
  void rollback(const StateView& state, const Tensor& slots, const Tensor& counts);

  /// The writes of the call checked last, as far as the host knows them.
  std::span<const SlotWrite> written() const { return written_; }
  bool knows_all_writes() const { return knows_all_; }

 private:
  void collect_writes(const Batch& batch);
  void collect(const StateView& state, FaultKind kind, const Tensor& slots, IntArray paired);

  /// Two entries of written_ with the same slot, the earlier first; null if all differ.
  const SlotWrite* find_repeat();

  std::vector<SlotWrite> written_;
  bool knows_all_ = false;
};

void check_row_ids(const Tensor& row_ids, int64_t table_rows);

/// Puts the arrays into a planned batch.
Batch with_arrays(Batch batch, const BatchArgs& args);

}  // namespace engram
