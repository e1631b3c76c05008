#include "backends/cuda/gemm/upload.hpp"

#include <algorithm>

#include "backends/cuda/gemm/kernels.hpp"
#include "base/threads.hpp"
#include "description/folded_weights.hpp"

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

/// write(output, to) makes the scales of the tiles that start at that output.
Buffer upload_scales(Device& device, const LayerShape& shape,
                     FunctionRef<void(int64_t, std::span<float>)> write) {
  const int64_t down = shape.projected_width() / kScaleRows;
  const int64_t across = shape.embed_width() / kScaleColumns;
  std::vector<float> scales(down * across);
  for (int64_t i = 0; i < down; ++i)
    write(i * kScaleRows, std::span(scales).subspan(i * across, across));
  return device.constant(scales);
}

Uploaded upload_folded(Device& device, const MixerSetup& setup, const FoldedWeights& weights) {
  const LayerShape& shape = setup.constants.shape;
  const auto codes = [&](int64_t output, uint8_t* to) { weights.read_codes(output, to); };
  const auto scales = [&](int64_t output, std::span<float> to) {
    std::ranges::fill(to, weights.scale(output));
  };
  return {upload_rows(device, setup, shape.embed_width(), codes),
          upload_scales(device, shape, scales), 0, true};
}

Uploaded upload_codes(Device& device, const MixerSetup& setup, const ProjectionWeights& weights) {
  const LayerShape& shape = setup.constants.shape;
  const auto codes = [&](int64_t output, uint8_t* to) { weights.read_codes(output, to); };
  const auto scales = [&](int64_t output, std::span<float> to) {
    weights.read_scales(output, kScaleColumns, to.data());
  };
  return {upload_rows(device, setup, shape.embed_width(), codes),
          upload_scales(device, shape, scales), weights.matrix_scale(), setup.fp8_projection};
}

}  // namespace

Uploaded upload_weights(Device& device, const MixerSetup& setup, bool may_fold) {
  const LayerShape& shape = setup.constants.shape;
  const ProjectionWeights weights(setup.description, setup.fp8_projection, setup.threads);
  if (!keeps_fp8(setup.description, setup.fp8_projection, kFp8Support)) {
    const DType dtype = setup.constants.dtype;
    const auto values = [&](int64_t output, uint8_t* to) {
      weights.read_values(output, dtype, to);
    };
    return {upload_rows(device, setup, bytes_of(dtype, shape.embed_width()), values)};
  }
  if (may_fold && !setup.fp8_projection) {
    const auto folded = FoldedWeights::of(weights, shape, kFp8Support, setup.threads);
    if (folded) return upload_folded(device, setup, *folded);
  }
  return upload_codes(device, setup, weights);
}

}  // namespace engram::cuda
