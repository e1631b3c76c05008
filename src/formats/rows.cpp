#include "formats/rows.hpp"

#include <algorithm>

#include "formats/registry.hpp"

namespace engram {

ShardSpot StoredMatrix::locate(int64_t index) const {
  if (shard_ends.empty()) {
    const int64_t local = index % shard_rows;
    return {index / shard_rows, local, std::min(shard_rows - local, rows - index)};
  }
  const auto end = std::upper_bound(shard_ends.begin(), shard_ends.end(), index);
  const int64_t first = end == shard_ends.begin() ? 0 : end[-1];
  return {end - shard_ends.begin(), index - first, *end - index};
}

RowBytes StoredMatrix::row(int64_t index) const {
  const ShardSpot spot = locate(index);
  const auto& shard = shards[spot.shard];
  const int64_t local = spot.local;
  RowBytes bytes{.id = index};
  for (int p = 0; p < kPlanes; ++p) {
    const int64_t line = p == kCodes ? local : local / rows_per_scale;
    bytes.plane[p] = (shard[p].data + line * plane_bytes(format, p)).as<uint8_t>();
  }
  return bytes;
}

void decode_row(const RowFormat& format, const RowBytes& row, DType dtype, void* out) {
  const RowDecoder decode = entry_of(format.encoding).decode;
  if (dtype == DType::kF32) return decode(format, row, static_cast<float*>(out));
  std::vector<float> values(format.width);
  decode(format, row, values.data());
  with_activation(dtype, [&]<class T>(T) {
    std::ranges::transform(values, static_cast<T*>(out), [](float x) { return from_float<T>(x); });
  });
}

void decode_rows(const StoredMatrix& matrix, int64_t first, int64_t count, DType dtype, void* out) {
  const int64_t stride = bytes_of(dtype, matrix.format.width);
  for (int64_t i = 0; i < count; ++i) {
    decode_row(matrix.format, matrix.row(first + i), dtype,
               static_cast<uint8_t*>(out) + i * stride);
  }
}

}  // namespace engram
