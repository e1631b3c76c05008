#pragma once

#include "formats/rows.hpp"

namespace engram {

/// Gives row i of `to` the row ids[i] of `from`, for i from `begin` to `end`, both in host memory.
/// Skips the rows that `from` lacks, and returns the number of the others. `for_bus` says that a
/// GPU will read them next.
int64_t copy_rows(const RowView& from, IntArray ids, const RowView& to, int64_t begin, int64_t end,
                  bool for_bus);

}  // namespace engram
