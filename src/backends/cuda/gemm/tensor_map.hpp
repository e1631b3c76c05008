// A GEMM's operands as TMA loads them into the stages of a pipeline; see pipeline.cuh.
#pragma once

#include <cuda.h>

#include "backends/cuda/gemm/tiles.hpp"

namespace engram::cuda {

/// A k-block is this many bytes of each row of an operand: the width of the swizzle.
constexpr int kBlockKBytes = 128;
constexpr int kMaxStages = 16;

/// A K-major matrix that is loaded in tiles of some rows by one k-block, with the 128-byte swizzle
/// that wgmma reads. What lies outside the matrix reads as zeros.
struct TmaOperand {
  /// `data` and `row_bytes` are multiples of 16.
  TmaOperand(const void* data, int64_t rows, int64_t row_bytes, int tile_rows, int stage_count);

  CUtensorMap map;
  int32_t k_blocks;
  int32_t tile_bytes;
  int32_t stage_bytes;  // the tile's, rounded up to the swizzle's eight rows
  int32_t stages;
};

struct Operands {
  TmaOperand weights;
  TmaOperand activations;
  Tiles tiles;
  // The most TMA loads of weights that a block has under way: while it first fills its stages, and
  // afterwards.
  int32_t first_in_flight;
  int32_t in_flight;

  int shared_bytes() const {
    return weights.stages * weights.stage_bytes + activations.stages * activations.stage_bytes;
  }
};

}  // namespace engram::cuda
