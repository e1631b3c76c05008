// Copies a share of a table into memory. Both ways report progress and stop when asked.
#pragma once

#include "table/layout.hpp"
#include "table/share.hpp"
#include "table/table.hpp"

namespace engram {

/// Fills `to`, which has the bytes of the share's BlockLayout in one block.
void load_to_host(const Share& share, uint8_t* to, const TableOptions& options);

/// One buffer for each block. The host holds a few pieces at a time, never the table.
std::vector<Buffer> load_to_device(const Share& share, const BlockLayout& layout, Memory& device,
                                   const TableOptions& options);

}  // namespace engram
