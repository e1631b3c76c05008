#pragma once

#include "backends/cuda/common/stream.hpp"

namespace engram::cuda {

struct CopyArgs {
  static constexpr int kMaxRank = 16;

  struct Axis {
    int64_t size;
    int64_t to_stride;  // in bytes
    int64_t from_stride;
  };

  uint8_t* to;
  const uint8_t* from;
  int32_t unit;  // bytes that are contiguous and aligned on both sides: 1, 2, 4, 8 or 16
  int32_t rank;
  Axis axes[kMaxRank];  // fastest first
  int64_t units;
};

void copy_strided(const CopyArgs& args, const Stream& stream);

}  // namespace engram::cuda
