#include "backends/cuda/gemm/upload.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cuda/gemm/kernels.hpp"
#include "base/error.hpp"
#include "base/threads.hpp"

namespace engram::cuda {
namespace {

using Parts = std::vector<StoredMatrix>;

/// Whether one scale covers each tile of kScaleRows by kScaleColumns.
bool has_tiled_scales(const StoredMatrix& part) {
  if (part.rows % kScaleRows != 0) return false;
  if (part.format.encoding == Encoding::kFp8) return true;
  return part.format.encoding == Encoding::kFp8Blocks && part.format.group % kScaleColumns == 0 &&
         part.rows_per_scale % kScaleRows == 0 && part.shards.size() == 1;
}

std::vector<float> tile_scales(const Parts& parts) {
  std::vector<float> scales;
  for (const StoredMatrix& part : parts) {
    const RowFormat& format = part.format;
    for (int64_t row = 0; row < part.rows; row += kScaleRows) {
      const RowBytes bytes = part.row(row);
      for (int i = 0; i < format.width; i += kScaleColumns) {
        const bool grouped = format.encoding == Encoding::kFp8Blocks;
        scales.push_back((grouped ? group_entry(format, bytes, kScales, i) : 1.0F) * format.scale);
      }
    }
  }
  return scales;
}

/// A power of two, so that widening the codes rounds nothing, that fits the largest finite weight.
float scale_for(const Parts& parts, int threads) {
  constexpr float kLargestCode = 448;
  float largest = 0;
  for (const StoredMatrix& part : parts) {
    std::vector<float> of_row(part.rows);
    parallel_ranges(threads, part.rows, 16, [&](int64_t begin, int64_t end) {
      std::vector<float> values(part.format.width);
      for (int64_t row = begin; row < end; ++row) {
        decode_rows(part, row, 1, DType::kF32, values.data());
        float most = 0;
        for (const float x : values) most = std::isfinite(x) ? std::max(most, std::abs(x)) : most;
        of_row[row] = most;
      }
    });
    for (const float x : of_row) largest = std::max(largest, x);
  }
  int exponent = 0;
  std::frexp(largest / kLargestCode, &exponent);
  return std::ldexp(1.0F, std::max(exponent, -100));
}

using WriteRows = FunctionRef<void(const StoredMatrix&, int64_t, int64_t, uint8_t*)>;

/// write(part, first, count, to) makes rows of `row_bytes`. The host holds only a piece at a time.
Buffer upload_rows(Device& device, const MixerSetup& setup, int64_t row_bytes, WriteRows write) {
  constexpr int64_t kPieceBytes = 16 << 20;
  const int64_t outputs = setup.constants.shape.projected_width();
  const int64_t piece_rows = clamp(kPieceBytes / row_bytes, 1, outputs);
  Buffer data = device.allocate(outputs * row_bytes);
  const Buffer buffer = allocate_host(piece_rows * row_bytes);
  auto* piece = static_cast<uint8_t*>(buffer.get());
  Address next = address_of(data);
  for (const StoredMatrix& part : setup.description.projection) {
    for (int64_t first = 0; first < part.rows; first += piece_rows) {
      const int64_t rows = std::min(piece_rows, part.rows - first);
      parallel_ranges(setup.threads, rows, 64, [&](int64_t begin, int64_t end) {
        write(part, first + begin, end - begin, piece + begin * row_bytes);
      });
      device.upload(next, piece, rows * row_bytes, {});
      next = next + rows * row_bytes;
    }
  }
  device.wait({});
  return data;
}

Uploaded upload_codes(Device& device, const MixerSetup& setup) {
  const int64_t inputs = setup.constants.shape.embed_width();
  const auto copy = [&](const StoredMatrix& part, int64_t first, int64_t count, uint8_t* to) {
    for (int64_t i = 0; i < count; ++i) {
      memcpy(to + i * inputs, part.row(first + i).plane[kCodes], inputs);
    }
  };
  return {upload_rows(device, setup, inputs, copy),
          device.constant(tile_scales(setup.description.projection))};
}

Uploaded upload_quantized(Device& device, const MixerSetup& setup) {
  const LayerShape& shape = setup.constants.shape;
  const int64_t inputs = shape.embed_width();
  const float scale = scale_for(setup.description.projection, setup.threads);
  const auto quantize = [&](const StoredMatrix& part, int64_t first, int64_t count, uint8_t* to) {
    std::vector<float> values(inputs);
    for (int64_t row = first; row < first + count; ++row) {
      decode_rows(part, row, 1, DType::kF32, values.data());
      for (const float x : values) *to++ = from_float<E4M3>(x / scale).bits;
    }
  };
  const int64_t tiles = shape.projected_width() / kScaleRows * (inputs / kScaleColumns);
  return {upload_rows(device, setup, inputs, quantize),
          device.constant(std::vector<float>(tiles, scale)), scale};
}

}  // namespace

Uploaded upload_weights(Device& device, const MixerSetup& setup) {
  const LayerShape& shape = setup.constants.shape;
  const Parts& parts = setup.description.projection;
  const bool has_tiles =
      shape.projected_width() % kScaleRows == 0 && shape.embed_width() % kScaleColumns == 0;
  if (setup.fp8_projection && !has_tiles) {
    bad_value(
        "projection: 'fp8' needs multiples of {} outputs and {} inputs, but this layer has "
        "{} and {}",
        kScaleRows, kScaleColumns, shape.projected_width(), shape.embed_width());
  }
  if (setup.fp8_projection) return upload_quantized(device, setup);
  if (has_tiles && std::ranges::all_of(parts, has_tiled_scales)) return upload_codes(device, setup);

  const DType dtype = setup.constants.dtype;
  const auto round = [&](const StoredMatrix& part, int64_t first, int64_t count, uint8_t* to) {
    decode_rows(part, first, count, dtype, to);
  };
  return {upload_rows(device, setup, bytes_of(dtype, shape.embed_width()), round)};
}

}  // namespace engram::cuda
