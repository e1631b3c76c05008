#include "backends/cuda/table/relay_rows.hpp"

#include "backends/cuda/device.hpp"

namespace engram::cuda {

void Device::relay(const RelayRequest& request, Queue queue) {
  const Scope scope(*this, queue);
  IntArray ids = request.ids;
  ids.data = ids.data + request.first * ids.element_bytes;
  RelayArgs args{.ids = ids,
                 .first_row = request.table.first_row,
                 .rows = request.table.rows,
                 .count = request.count,
                 .mailbox = request.mailbox,
                 .lock = request.lock,
                 .ticket = request.ticket};
  for (int p = 0; p < kPlanes && request.table.strides[p] > 0; ++p) {
    const int64_t bytes = request.table.strides[p];
    const auto* table = request.table.blocks[0][p].as<const uint8_t>();
    int32_t unit = 16;
    while (!all_aligned(unit, table, bytes)) unit /= 2;
    args.planes[p] = {table, request.staged.blocks[0][p].as<const uint8_t>(),
                      request.out.blocks[0][p].as<uint8_t>() + request.first * bytes,
                      static_cast<int32_t>(bytes), unit};
  }
  relay_rows(args, scope.stream());
}

}  // namespace engram::cuda
