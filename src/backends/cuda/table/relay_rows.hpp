#pragma once

#include "backends/cuda/common/stream.hpp"
#include "formats/row_format.hpp"
#include "table/relay_mailbox.hpp"

namespace engram::cuda {

/// A RelayRequest, with `ids` and `out` moved to its first row.
struct RelayArgs {
  struct Plane {
    const uint8_t* table;
    const uint8_t* staged;
    uint8_t* out;
    int32_t row_bytes;  // 0 if the format lacks it
    int32_t unit;       // the widest load that the table's rows are aligned for
  };

  Plane planes[kPlanes];
  IntArray ids;
  int64_t first_row;  // of the table
  int64_t rows;
  int32_t count;
  RelayMailbox* mailbox;
  RelayLock* lock;
  RelayTicket* ticket;
};

void relay_rows(const RelayArgs& args, const Stream& stream);

}  // namespace engram::cuda
