#pragma once

#include "device/faults.hpp"
#include "device/scratch.hpp"
#include "table/layout.hpp"
#include "table/placement.hpp"

namespace engram {

/// Brings the rows of one call, still quantized, to kernels that cannot read them where they are.
/// For a GPU the ids come down, the host's threads gather into pinned memory, and one copy for each
/// block takes the rows over. On CUDA all of that is queued, and a table that has a Relay uses that
/// instead.
class Gather {
 public:
  /// Carves the buffers for `count` rows.
  Gather(Placement& table, Memory& device, int64_t count, Scratch& scratch);

  /// `ids` are in the device's memory, and stay there as long as the result is used. A read that
  /// happens at once throws its error; a queued one leaves it in `faults`.
  RowSource run(IntArray ids, Faults& faults, Queue queue);

 private:
  Placement& table_;
  Memory& device_;
  BlockLayout layout_;
  int64_t flag_bytes_;  // after the rows: RowRead::failed
  void* read_scratch_;
  Address host_ids_;
  Address host_rows_;
  Address ticket_;               // for a relay
  std::vector<Address> blocks_;  // on the device
  RowView view_;                 // what kernels read
};

}  // namespace engram
