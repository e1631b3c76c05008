#include "formats/read_plane.hpp"

namespace engram {

void read_plane(const StoredMatrix& matrix, int plane, int64_t first, int64_t count, uint8_t* to) {
  const int64_t stride = plane_bytes(matrix.format, plane);
  for (int64_t id = first; id < first + count;) {
    const ShardSpot spot = matrix.locate(id);
    const int64_t rows = std::min(first + count - id, spot.rows_left);
    const Extent& extent = matrix.shards[spot.shard][plane];
    const Address from = extent.data + spot.local * stride;
    if (extent.file) {
      extent.file->read(to, from.offset, rows * stride);
    } else {
      memcpy(to, from.as<void>(), rows * stride);
    }
    to += rows * stride;
    id += rows;
  }
}

}  // namespace engram
