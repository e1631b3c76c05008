// One function for each place where rows can live. Each throws ENGRAM_ERROR_MEMORY, before it
// loads anything, if they do not fit.
#pragma once

#include "table/row_range.hpp"
#include "table/table.hpp"

namespace engram {

/// Copies the range to a GPU, or uses it where it is if it was borrowed there.
std::unique_ptr<Table> device_table(const RowRange& range, Memory& device,
                                    const TableOptions& options);

/// Copies the range to host memory, or uses it where it is if it was borrowed.
std::unique_ptr<Table> host_table(const RowRange& range, Memory& device,
                                  const TableOptions& options);

/// Reads rows from the checkpoint's files as they are needed.
std::unique_ptr<Table> disk_table(const RowRange& range, Memory& device,
                                  const TableOptions& options);

}  // namespace engram
