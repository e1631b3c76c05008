// NGramHashMapping, dense and packed. Even thousands of tokens take little longer than a launch,
// so there is only one. The new state may replace the past, which only a sequence's first tokens
// read: one warp hashes those and then writes the state. Every other id has a thread of its own.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

struct Args : Checked<HashOp> {
  FaultRecord* faults;
};

__device__ void write_id(const HashOp& op, const Span& s, int64_t position, int32_t head) {
  op.store_id(op.hash_ids, (s.begin + position) * op.heads() + head,
              op.head(head).row(mix_of_head(op, s, position, head)));
}

/// A whole warp calls this.
__device__ void hash_start(const HashOp& op, const Span& s, int lane) {
  const int64_t ids = clamp(s.length, 0, op.history()) * op.heads();
#pragma unroll 1
  for (int64_t i = lane; i < ids; i += kWarp) write_id(op, s, i / op.heads(), i % op.heads());
  __syncwarp();
  if (lane == 0) write_hash_state(op, s);
}

// Four of grid_over's blocks to a multiprocessor keep a long prompt to one wave.
__global__ void __launch_bounds__(256, 4) ngram_hash_kernel(const __grid_constant__ Args op) {
  pdl_wait();
  const bool good = op.is_good();
  if (op.faults != nullptr && blockIdx.x == gridDim.x - 1) {
    for (int32_t j = threadIdx.x; j < op.heads(); j += blockDim.x) {
      if (op.sizes[j] < 1) report(op.faults, {FaultKind::kVocabSize, j, op.sizes[j]});
    }
  }
  const int64_t starts = op.spans.sequences * kWarp;
  for_each_item(starts + op.spans.tokens * op.heads(), [&](int64_t item) {
    if (item < starts) {
      if (good) return hash_start(op, op.spans.at(item / kWarp), item % kWarp);
      if (item % kWarp == 0) pad_hash_state(op, item / kWarp);
      return;
    }
    const int64_t i = item - starts;
    if (!good) return op.store_id(op.hash_ids, i, 0);
    const int64_t token = i / op.heads();
    const Span s = op.spans.holding(token);
    if (token - s.begin >= op.history()) write_id(op, s, token - s.begin, i - token * op.heads());
  });
}

}  // namespace

void ngram_hash(const Checked<HashOp>& op, FaultRecord* faults, const Stream& stream) {
  const int64_t items = op.spans.sequences * kWarp + op.spans.tokens * op.heads();
  launch(ngram_hash_kernel, grid_over(items, stream), stream, Args{op, faults});
}

}  // namespace engram::cuda
