#pragma once

#include "backends/cuda/common/stream.hpp"
#include "formats/row_formats.hpp"

namespace engram::cuda {

struct CopyRowsArgs {
  const uint8_t* planes[kPlanes];  // [rows, sizes[p]]
  int64_t sizes[kPlanes];
  int64_t first_row;
  int64_t rows;
  IntArray ids;  // [count]
  int64_t count;
  uint8_t* to;  // [count, the sum of the sizes]
};

void copy_rows(const CopyRowsArgs& args, const Stream& stream);

}  // namespace engram::cuda
