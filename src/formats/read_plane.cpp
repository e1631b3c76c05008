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

Extent in_memory(const Extent& extent, int64_t bytes) {
  if (!extent.file) return extent;
  const Buffer copy = allocate_host(bytes);
  extent.file->read(copy.get(), extent.data.offset, bytes);
  return {address_of(copy), nullptr, copy};
}

StoredMatrix in_memory(StoredMatrix matrix) {
  for (int64_t first = 0; first < matrix.rows;) {
    const ShardSpot spot = matrix.locate(first);
    for (int p = 0; p < kPlanes; ++p) {
      const int64_t lines = ceil_div(spot.rows_left, p == kCodes ? 1 : matrix.rows_per_scale);
      Extent& extent = matrix.shards[spot.shard][p];
      extent = in_memory(extent, lines * plane_bytes(matrix.format, p));
    }
    first += spot.rows_left;
  }
  return matrix;
}

}  // namespace engram
