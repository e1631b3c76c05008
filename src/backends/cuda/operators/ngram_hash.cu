// NGramHashMapping, dense and packed: a thread for each id, then one for each sequence's state.
// Even thousands of tokens take little longer than the launch.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/operators/kernels.hpp"

namespace engram::cuda {
namespace {

__global__ void hash_ids_kernel(const __grid_constant__ Checked<HashOp> op) {
  await_previous();
  const bool good = op.is_good();
  for_each_item(op.spans.tokens * op.heads(), [&](int64_t i) {
    if (!good) return op.store_id(op.hash_ids, i, 0);
    const int64_t token = i / op.heads();
    const int32_t head = i - token * op.heads();
    const Span s = op.spans.holding(token);
    op.store_id(op.hash_ids, i, op.head(head).row(mix_of_head(op, s, token - s.begin, head)));
  });
}

__global__ void hash_state_kernel(const __grid_constant__ Checked<HashOp> op) {
  await_previous();
  for_each_item(op.spans.sequences, [&](int64_t b) {
    op.is_good() ? write_hash_state(op, op.spans.at(b)) : pad_hash_state(op, b);
  });
}

}  // namespace

void hash_ids(const Checked<HashOp>& op, const Stream& stream) {
  launch(hash_ids_kernel, grid_over(op.spans.tokens * op.heads(), stream), stream, op);
}

void hash_state(const Checked<HashOp>& op, const Stream& stream) {
  launch(hash_state_kernel, grid_over(op.spans.sequences, stream), stream, op);
}

}  // namespace engram::cuda
