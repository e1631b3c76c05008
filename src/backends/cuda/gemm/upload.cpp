#include "backends/cuda/gemm/upload.hpp"

#include <algorithm>

#include "backends/cuda/gemm/kernels.hpp"
#include "base/threads.hpp"
#include "description/projection_weights.hpp"

namespace engram::cuda {
namespace {

constexpr Fp8Support kFp8Support{
    .tile_rows = kScaleRows, .tile_columns = kScaleColumns, .whole_tiles = true};

/// write(output, to) makes a row of `row_bytes`. The host holds only a piece at a time.
Buffer upload_rows(Device& device, const MixerSetup& setup, int64_t row_bytes,
                   FunctionRef<void(int64_t, uint8_t*)> write) {
  constexpr int64_t kPieceBytes = 16 << 20;
  const int64_t outputs = setup.constants.shape.projected_width();
  const int64_t piece_rows = clamp(kPieceBytes / row_bytes, 1, outputs);
  Buffer data = device.allocate(outputs * row_bytes);
  const Buffer buffer = allocate_host(piece_rows * row_bytes);
  auto* piece = static_cast<uint8_t*>(buffer.get());
  for (int64_t first = 0; first < outputs; first += piece_rows) {
    const int64_t rows = std::min(piece_rows, outputs - first);
    parallel_ranges(setup.threads, rows, 64, [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) write(first + r, piece + r * row_bytes);
    });
    device.upload(address_of(data) + first * row_bytes, piece, rows * row_bytes, {});
  }
  device.wait({});
  return data;
}

std::vector<float> tile_scales(const ProjectionWeights& weights, const LayerShape& shape) {
  const int64_t down = shape.projected_width() / kScaleRows;
  const int64_t across = shape.embed_width() / kScaleColumns;
  std::vector<float> scales(down * across);
  for (int64_t i = 0; i < down; ++i) {
    weights.read_scales(i * kScaleRows, kScaleColumns, &scales[i * across]);
  }
  return scales;
}

}  // namespace

Uploaded upload_weights(Device& device, const MixerSetup& setup) {
  const LayerShape& shape = setup.constants.shape;
  const ProjectionWeights weights(setup.description, setup.fp8_projection, setup.threads);
  if (keeps_fp8(setup.description, setup.fp8_projection, kFp8Support)) {
    const auto codes = [&](int64_t output, uint8_t* to) { weights.read_codes(output, to); };
    return {upload_rows(device, setup, shape.embed_width(), codes),
            device.constant(tile_scales(weights, shape)), weights.matrix_scale()};
  }
  const DType dtype = setup.constants.dtype;
  const auto values = [&](int64_t output, uint8_t* to) { weights.read_values(output, dtype, to); };
  return {upload_rows(device, setup, bytes_of(dtype, shape.embed_width()), values)};
}

}  // namespace engram::cuda
