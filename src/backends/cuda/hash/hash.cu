// The row ids themselves, for a caller or a table that gathers on the host. It follows the checks,
// so that a sequence at fault names no rows.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/mixer/kernels.hpp"

namespace engram::cuda {
namespace {

struct Args : CheckArgs {
  int32_t heads;
  int64_t* row_ids;
};

__global__ void hash_kernel(const __grid_constant__ Args args) {
  const Batch& batch = args.batch;
  pdl_wait();
  for_each_item(batch.tokens * args.heads, [&](int64_t i) {
    const int64_t token = i / args.heads;
    const Sequence s = batch.sequences == 0 ? Sequence{} : sequence_of(batch, token);
    const bool runs = s.live && args.sequences[s.index].sound;
    args.row_ids[i] = runs ? row_id_of(batch, args.hash, s, token, i % args.heads) : kNoRow;
  });
}

}  // namespace

void hash_tokens(const CheckArgs& check, int64_t* row_ids, const Stream& stream) {
  const int32_t heads = (check.hash.order - 1) * check.hash.heads_per_order;
  launch(hash_kernel, grid_over(check.batch.tokens * heads, stream), stream,
         Args{check, heads, row_ids});
}

}  // namespace engram::cuda
