// Copies a share of a table into memory. Both ways report progress and stop when asked.
#pragma once

#include "table/layout.hpp"
#include "table/share.hpp"
#include "table/table.hpp"

namespace engram {

/// Is told of each piece of memory, on any thread, just before that is filled.
using PreparePiece = void (*)(uint8_t* start, int64_t bytes);

/// Fills `to`, which is untouched and has the bytes of the share's BlockLayout in one block. Throws
/// ENGRAM_ERROR_MEMORY if others take the memory that the rest needs, as ranks loading at once do.
void load_to_host(const Share& share, uint8_t* to, const TableOptions& options,
                  PreparePiece prepare = nullptr);

/// One buffer for each block. The host holds a few pieces at a time, never the table.
std::vector<Buffer> load_to_device(const Share& share, const BlockLayout& layout, Memory& device,
                                   const TableOptions& options);

}  // namespace engram
