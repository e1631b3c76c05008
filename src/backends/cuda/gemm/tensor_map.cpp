#include "backends/cuda/gemm/tensor_map.hpp"

#include "backends/cuda/device.hpp"

namespace engram::cuda {

TmaOperand::TmaOperand(const void* data, int64_t rows, int64_t row_bytes, int tile_rows,
                       int stage_count)
    : k_blocks(static_cast<int32_t>(ceil_div(row_bytes, kBlockKBytes))),
      tile_bytes(tile_rows * kBlockKBytes),
      stage_bytes(static_cast<int32_t>(round_up(tile_rows, 8) * kBlockKBytes)),
      stages(std::min(stage_count, kMaxStages)) {
  static const auto encode = ENGRAM_DRIVER(cuTensorMapEncodeTiled);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(row_bytes), static_cast<cuuint64_t>(rows)};
  const cuuint32_t tile[] = {kBlockKBytes, static_cast<cuuint32_t>(tile_rows)};
  const cuuint32_t steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(data), sizes, sizes, tile,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  // The runtime numbers its errors as the driver does.
  check(static_cast<cudaError_t>(result), "encoding a tensor map");
}

}  // namespace engram::cuda
