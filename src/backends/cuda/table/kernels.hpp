// The kernels that read a table, for a lookup. The mixer's fetch reads rows in the same way.
#pragma once

#include "backends/cuda/common/fault_record.hpp"
#include "backends/cuda/common/stream.hpp"
#include "formats/row_format.hpp"
#include "table/held_rows.hpp"

namespace engram {
struct RowSource;
}

namespace engram::cuda {

/// A RowSource, whose view has one block, and where its rows go.
struct RowArgs {
  RowFormat format;
  const uint8_t* planes[kPlanes];
  int64_t strides[kPlanes];
  int64_t view_rows;
  HeldRows held;
  IntArray ids;
  bool gathered;
  const uint8_t* failed;
  int64_t count;
  void* out;                // [count, width]
  DType dtype;              // of out; kE4M3 for an FP8 GEMM, and kU8 for rows as they are stored
  const uint64_t* overlay;  // OverlayView::current

  /// Where row i of the call, which has this id, is in the view; or kNoRow.
  ENGRAM_HD int64_t place_of(int64_t i, int64_t id) const {
    if (!held.holds(id)) return kNoRow;
    return gathered ? i : id - held.first;
  }

  /// The id of the row at a place in the view. Rows that come without ids need none.
  ENGRAM_HD int64_t id_at(int64_t place) const {
    return gathered && ids ? ids[place] : place + held.first;
  }
};

RowArgs row_args(const RowSource& source, int64_t count, DType dtype, void* out);

struct LookupArgs : RowArgs {
  FaultRecord* faults;

#ifdef __CUDACC__
  /// Row i's place in the view, kNoRow for zeros, or kBadRow. One thread of each row `reports`.
  __device__ int64_t find(int64_t i, bool reports) const {
    if (!ids) return i;
    const int64_t id = ids[i];
    if (const Fault fault = held.check(i, id)) {
      if (reports) report(faults, fault);
      return kBadRow;
    }
    return failed != nullptr && failed[i] != 0 ? kBadRow : place_of(i, id);
  }
#endif
};

void dequantize_rows(const LookupArgs& args, const Stream& stream);

/// `marks_bad_ids` is Lookup::marks_bad_stored_rows().
void copy_rows(const LookupArgs& lookup, bool marks_bad_ids, const Stream& stream);

}  // namespace engram::cuda
