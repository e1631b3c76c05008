#pragma once

#include "formats/rows.hpp"

namespace engram {

/// Copies one plane of `count` rows, from the row `first` on, out of files or host memory.
void read_plane(const StoredMatrix& matrix, int plane, int64_t first, int64_t count, uint8_t* to);

}  // namespace engram
