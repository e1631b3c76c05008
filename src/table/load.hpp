// Copies a range of a table into memory. Both ways report progress and stop when asked.
#pragma once

#include "device/memory.hpp"
#include "table/layout.hpp"
#include "table/options.hpp"
#include "table/row_range.hpp"

namespace engram {

/// Is told of each piece of memory, on any thread, just before that is filled.
using PreparePiece = void (*)(uint8_t* start, int64_t bytes);

/// Fills `to`, which is untouched and has the bytes of the range's BlockLayout in one block. Throws
/// ENGRAM_ERROR_MEMORY if others take the memory that the rest needs, as ranks loading at once do.
void load_to_host(const RowRange& range, uint8_t* to, const TableOptions& options,
                  PreparePiece prepare = nullptr);

/// One buffer for each block. The host holds a few pieces at a time, never the table.
std::vector<Buffer> load_to_device(const RowRange& range, const BlockLayout& layout, Memory& device,
                                   const TableOptions& options);

}  // namespace engram
