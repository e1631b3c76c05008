#include "backends/cuda/gemm/tensor_map.hpp"

#include <array>

#include "backends/cuda/device.hpp"

namespace engram::cuda {
namespace {

/// All that a tensor map depends on.
struct Geometry {
  const void* data;
  int64_t rows;
  int64_t row_bytes;
  int tile_rows;

  bool operator==(const Geometry&) const = default;
};

CUtensorMap encode(const Geometry& matrix) {
  static const auto encode_tiled = ENGRAM_DRIVER(cuTensorMapEncodeTiled);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.row_bytes),
                              static_cast<cuuint64_t>(matrix.rows)};
  const cuuint32_t box[] = {kBlockKBytes, static_cast<cuuint32_t>(matrix.tile_rows)};
  const cuuint32_t element_strides[] = {1, 1};
  CUtensorMap map{};
  const CUresult result = encode_tiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(matrix.data), sizes, sizes, box,
      element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check_driver(result, "encoding a tensor map");
  return map;
}

/// Decoding asks for the same two maps of each layer in step after step, so a thread keeps its
/// latest. A map refers to no allocation, only to an address, and so cannot go stale.
const CUtensorMap& tensor_map(const Geometry& matrix) {
  constexpr size_t kKept = 16;
  struct Latest {
    std::array<CUtensorMap, kKept> maps;
    std::array<Geometry, kKept> geometries;  // no matrix is at null, as an unused entry is
    size_t oldest;
  };
  thread_local Latest latest{};
  for (size_t i = 0; i < kKept; ++i) {
    if (latest.geometries[i] == matrix) return latest.maps[i];
  }
  const size_t i = latest.oldest;
  latest.maps[i] = encode(matrix);
  latest.geometries[i] = matrix;
  latest.oldest = (i + 1) % kKept;
  return latest.maps[i];
}

}  // namespace

TmaOperand::TmaOperand(const void* data, int64_t rows, int64_t row_bytes, int tile_rows,
                       int stage_count)
    : map(tensor_map({data, rows, row_bytes, tile_rows})),
      k_blocks(static_cast<int32_t>(ceil_div(row_bytes, kBlockKBytes))),
      tile_bytes(tile_rows * kBlockKBytes),
      stage_bytes(static_cast<int32_t>(round_up(tile_rows, 8) * kBlockKBytes)),
      stages(std::min(stage_count, kMaxStages)) {}

}  // namespace engram::cuda
