// The host's side of math/fault.hpp: finding faults before a call starts, and wording them.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "ops/layer_plan.hpp"

namespace engram {

/// Throws the fault, if it is one, as ENGRAM_ERROR_VALUE.
void throw_if(const Fault& fault);

/// Checks the contents of contiguous arrays, as far as they are on the host; a GPU checks the rest.
/// It keeps its memory from one call to the next.
class ContentCheck {
 public:
  /// A slot, and its index in the array that names it.
  using Named = std::pair<int64_t, int64_t>;

  /// `batch` is plan_batch's result for `args`.
  void batch(Batch batch, const BatchArgs& args, const HashParams& hash);

  void reset(const StateView& state, const Tensor& slots);
  void fork(const StateView& state, const Tensor& sources, const Tensor& targets);

  /// Checks allowances only if the state is on the host too.
  void rollback(const StateView& state, bool state_on_host, const Tensor& slots,
                const Tensor& counts);

  /// The slots that the call checked last writes; none if only the device knows them. For a batch,
  /// the indices are those of written_slot().
  std::span<const Named> written() const { return written_; }

 private:
  void collect(const StateView& state, FaultKind kind, const Tensor& slots, IntArray paired);

  /// Two entries of written_ with the same slot, the earlier first; null if all differ.
  const Named* find_repeat();

  std::vector<Named> written_;
};

void check_row_ids(const Tensor& row_ids, int64_t table_rows);

/// Puts the arrays into a planned batch.
Batch with_arrays(Batch batch, const BatchArgs& args);

}  // namespace engram
