// What a backend provides for tables.
#pragma once

#include "device/memory.hpp"
#include "formats/rows.hpp"
#include "table/held_rows.hpp"
#include "table/overlay_index.hpp"

namespace engram {

/// Where a kernel finds the i-th row of a call. A row that is not held reads as zeros, whatever
/// bytes stand for it: zero bytes need not decode to zeros.
struct RowSource {
  enum class Kind : uint8_t {
    kHashed,    // the mixer hashes its batch, and reads those rows of the view
    kById,      // row ids[i] of the view
    kGathered,  // row i of the view, which holds row ids[i]; without ids, a row that is held
    kDense,     // row i of `dense`, which is dequantized already
  };

  Kind kind = Kind::kHashed;
  const RowView* view = nullptr;
  HeldRows held;
  IntArray ids;
  Address failed;       // optional, with kGathered: a byte for each row, set if its read failed
  Address dense;        // [count, width] in the layer's dtype
  OverlayView overlay;  // applies to the rows that are held, unless they stay as stored

  /// For kById and kGathered in host memory: the row's number in the view, or -1 for zeros.
  int64_t find(int64_t i) const {
    if (ids && !held.holds(ids[i])) return -1;
    return kind == Kind::kGathered ? i : ids[i];
  }

  /// Likewise its bytes and its id; no bytes for zeros.
  RowBytes row(int64_t i) const {
    const int64_t id = ids ? ids[i] : 0;
    if (ids && !held.holds(id)) return {};
    RowBytes bytes = view->row(kind == Kind::kGathered ? i : id);
    bytes.id = id;
    return bytes;
  }
};

struct Lookup {
  RowSource source;  // kById or kGathered
  int64_t count = 0;
  DType dtype = DType::kNone;  // of out; kU8 for the rows as stored, with their planes side by side
  Address out;
  Address faults;  // see FaultFlag

  /// Whether this table fills the stored row of a bad id with ones, which is NaN in every format.
  /// Only one range of a table does, so that the ones survive a sum over all ranges.
  bool marks_bad_stored_rows() const { return source.held.first == 0; }
};

/// Any thread may use it. A bad id and a failed read give a row of NaN.
class TableKernels {
 public:
  virtual ~TableKernels() = default;

  virtual void lookup(const Lookup& lookup, Queue queue) const = 0;
};

}  // namespace engram
