#pragma once

#include "backends/cuda/common/stream.hpp"
#include "formats/trellis_search.hpp"

namespace engram::cuda {

/// A block searches some rows side by side, with each node's costs for them in one vector.
struct SweepShape {
  int rows;
  int threads;
  int blocks_each;  // for each multiprocessor
};

/// With few bits the nodes are many, and the last step's costs of all blocks must still fit L2.
constexpr SweepShape sweep_shape(int bits) {
  if (bits == 2) return {2, 1024, 1};
  if (bits == 3) return {4, 512, 2};
  return {8, 256, bits == 4 ? 2 : 4};
}

/// The bytes of one block's costs.
inline int64_t sweep_bytes(int bits, const trellis::Ring& ring) {
  return int64_t{trellis::kStates >> bits} * (ring.most_steps() + 1) * sweep_shape(bits).rows * 2;
}

struct SweepArgs {
  int bits;  // 2 to 8
  trellis::Ring ring;
  int64_t rows;
  const float* values;
  uint8_t* codes;
  void* costs;
};

void sweep_rings(const SweepArgs& args, int blocks, const Stream& stream);

}  // namespace engram::cuda
