// One function for each place where rows can live. Each throws ENGRAM_ERROR_MEMORY, before it
// loads anything, if they do not fit.
#pragma once

#include "table/share.hpp"
#include "table/table.hpp"

namespace engram {

/// Copies the share to a GPU, or uses it where it is if it was borrowed there.
std::unique_ptr<Table> device_table(const Share& share, Memory& device,
                                    const TableOptions& options);

/// Copies the share to host memory, or uses it where it is if it was borrowed.
std::unique_ptr<Table> host_table(const Share& share, Memory& device, const TableOptions& options);

/// Reads rows from the checkpoint's files as they are needed.
std::unique_ptr<Table> disk_table(const Share& share, Memory& device, const TableOptions& options);

}  // namespace engram
