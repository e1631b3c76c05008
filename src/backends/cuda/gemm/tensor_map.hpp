// Matrices as Hopper's copy engine brings them into shared memory; see ring.cuh.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace engram::cuda {

constexpr int kLineBytes = 128;  // of a factor's row in shared memory
constexpr int kDepthBytes = 32;  // of those, in one instruction
constexpr int kMostStages = 16;

/// A matrix that is read in tiles of some rows by one line, swizzled as products take them. What
/// lies outside it reads as zeros.
struct Tiles {
  /// `data` and `row_bytes` are multiples of 16.
  Tiles(const void* data, int64_t rows, int64_t row_bytes, int tile_rows, int stage_count);

  CUtensorMap map{};
  int32_t lines;  // in a row
  int32_t tile_bytes;
  int32_t stage_bytes;  // a multiple of eight lines
  int32_t stages;
};

struct Factors {
  Tiles weights;
  Tiles rows;
  int32_t in_flight;  // tiles of the weights

  int bytes() const {
    return weights.stages * weights.stage_bytes + rows.stages * rows.stage_bytes;
  }
};

}  // namespace engram::cuda
