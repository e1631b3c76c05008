#include "formats/read_plane.hpp"

#include <algorithm>

namespace engram {
namespace {

/// Whole rows pass through this much memory, which stays in a core's cache.
constexpr int64_t kSplitBytes = 1 << 20;

void read_bytes(const Extent& extent, int64_t offset, int64_t bytes, uint8_t* to) {
  const Address from = extent.data + offset;
  if (extent.file) {
    extent.file->read(to, from.offset, bytes);
  } else {
    memcpy(to, from.as<void>(), bytes);
  }
}

/// In one shard of host memory.
StoredMatrix planes_apart(const StoredMatrix& matrix) {
  std::array<Extent, kPlanes> planes;
  std::array<uint8_t*, kPlanes> to{};
  for (int p = 0; p < kPlanes; ++p) {
    const Buffer plane = allocate_host(matrix.rows * plane_bytes(matrix.format, p));
    planes[p] = {address_of(plane), nullptr, plane};
    to[p] = static_cast<uint8_t*>(plane.get());
  }
  read_planes(matrix, 0, matrix.rows, to);
  return {.format = matrix.format,
          .rows = matrix.rows,
          .shard_rows = std::max<int64_t>(matrix.rows, 1),
          .shards = {planes},
          .constants = matrix.constants};
}

}  // namespace

void read_planes(const StoredMatrix& matrix, int64_t first, int64_t count,
                 std::array<uint8_t*, kPlanes> to) {
  const int64_t whole = row_bytes(matrix.format);
  const int64_t step = matrix.whole_rows ? std::min(count, ceil_div(kSplitBytes, whole)) : count;
  std::vector<uint8_t> joined(matrix.whole_rows ? step * whole : 0);
  for (int64_t id = first; id < first + count;) {
    const ShardSpot spot = matrix.locate(id);
    const int64_t rows = std::min({first + count - id, spot.rows_left, step});
    const auto& shard = matrix.shards[spot.shard];
    if (matrix.whole_rows)
      read_bytes(shard[kCodes], spot.local * whole, rows * whole, joined.data());
    int64_t within_row = 0;
    for (int p = 0; within_row < whole; ++p) {
      const int64_t bytes = plane_bytes(matrix.format, p);
      if (matrix.whole_rows) {
        for (int64_t i = 0; i < rows; ++i) {
          memcpy(to[p] + i * bytes, &joined[i * whole + within_row], bytes);
        }
      } else {
        read_bytes(shard[p], spot.local * bytes, rows * bytes, to[p]);
      }
      to[p] += rows * bytes;
      within_row += bytes;
    }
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
  if (matrix.whole_rows) return planes_apart(matrix);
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
