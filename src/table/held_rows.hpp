#pragma once

#include "base/ngram_hash.hpp"
#include "device/fault.hpp"

namespace engram {

/// The rows that a table holds, of all that it has. Ids count through all of them.
struct HeldRows {
  int64_t first = 0;
  int64_t count = 0;
  int64_t total = 0;

  ENGRAM_HD bool holds(int64_t id) const { return id >= first && id - first < count; }

  /// For entry i of a lookup.
  ENGRAM_HD Fault check(int64_t i, int64_t id) const {
    return id >= kNoRow && id < total ? Fault{} : Fault{FaultKind::kRowRange, i, id, total};
  }
};

}  // namespace engram
