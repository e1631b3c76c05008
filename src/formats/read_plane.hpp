#pragma once

#include "formats/rows.hpp"

namespace engram {

/// Copies `count` rows, from the row `first` on, out of files or host memory. Each plane goes to an
/// array of its own, without gaps.
void read_planes(const StoredMatrix& matrix, int64_t first, int64_t count,
                 std::array<uint8_t*, kPlanes> to);

/// The first `bytes` of an extent in host memory: read into memory that the result owns, unless
/// they are in memory already.
Extent in_memory(const Extent& extent, int64_t bytes);

/// The same for a whole matrix, which then needs no file.
StoredMatrix in_memory(StoredMatrix matrix);

}  // namespace engram
