#include "formats/rows.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace engram {

std::string name_of(const RowFormat& format) {
  const bool powers_of_two = format.scale_type == DType::kE8M0;
  switch (format.encoding) {
    case Encoding::kF32: return "f32";
    case Encoding::kF16: return "f16";
    case Encoding::kBf16: return "bf16";
    case Encoding::kFp8: return "fp8";
    case Encoding::kFp8Blocks: return powers_of_two ? "mxfp8" : "fp8_blocks";
    case Encoding::kFp4Blocks: return powers_of_two ? "mxfp4" : "nvfp4";
    case Encoding::kAffine: return fmt::format("affine{}", format.bits);
    case Encoding::kGgufQ4_0: return "q4_0";
    case Encoding::kGgufQ4_1: return "q4_1";
    case Encoding::kGgufQ5_0: return "q5_0";
    case Encoding::kGgufQ5_1: return "q5_1";
    case Encoding::kGgufQ8_0: return "q8_0";
    case Encoding::kGgufIq4Nl: return "iq4_nl";
    case Encoding::kGgufMxfp4: return "mxfp4";
  }
  return "unknown";
}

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
  RowBytes bytes{};
  for (int p = 0; p < kPlanes; ++p) {
    const int64_t line = p == kCodes ? local : local / rows_per_scale;
    bytes.plane[p] = (shard[p].data + line * plane_bytes(format, p)).as<uint8_t>();
  }
  return bytes;
}

void decode_row(const RowFormat& format, const RowBytes& row, DType dtype, void* out) {
  with_row_traits(format.encoding, [&]<class Traits>(Traits) {
    with_activation(dtype, [&]<class T>(T) {
      for (int i = 0; i < format.width; ++i) {
        static_cast<T*>(out)[i] = from_float<T>(decode_element<Traits>(format, row, i));
      }
    });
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
