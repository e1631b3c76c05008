#pragma once

#include "table/options.hpp"
#include "table/row_range.hpp"

namespace engram {

/// As load_to_host, but processes of one user that give the same options.shared_name for the same
/// rows of the same unchanged files get one copy. The first loads it while the others wait. It is
/// gone when the last of them is, however they end.
Buffer shared_host_copy(const RowRange& range, const TableOptions& options);

}  // namespace engram
