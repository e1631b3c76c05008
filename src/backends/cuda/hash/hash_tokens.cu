// The row ids themselves, for a caller or a table that gathers on the host. It follows the checks,
// so that a sequence at fault names no rows.
#include "backends/cuda/hash/check_batch.cuh"
#include "hash/polynomial.hpp"

namespace engram::cuda {
namespace {

struct Args : CheckArgs {
  int32_t heads;
  int64_t* row_ids;
};

__global__ void __launch_bounds__(kCheckThreads)
    check_kernel(const __grid_constant__ CheckArgs args) {
  pdl_wait();
  check_sequences(args, blockIdx.x);
}

template <bool kPolynomial>
__global__ void hash_kernel(const __grid_constant__ Args args) {
  const Batch& batch = args.batch;
  pdl_wait();
  for_each_item(batch.tokens * args.heads, [&](int64_t i) {
    const int64_t token = i / args.heads;
    Sequence s = sequence_span(batch, batch.sequences == 0 ? 0 : sequence_index_of(batch, token));
    const Verdict verdict = args.sequences[s.index].checked();
    int64_t id = verdict == Verdict::kFails ? kBadRow : kNoRow;
    if (verdict == Verdict::kRuns && token >= s.begin && token < s.end) {
      const Fault fault = read_header(batch, s);
      if (i == s.begin * args.heads) report(args.faults, fault);
      const int32_t head = i % args.heads;
      id = fault         ? kBadRow
           : kPolynomial ? polynomial_row_id_of(batch, args.hash, s, token, head)
                         : row_id_of(batch, args.hash, s, token, head);
    }
    args.row_ids[i] = id;
  });
}

}  // namespace

void hash_tokens(const CheckArgs& check, bool polynomial, int64_t* row_ids, const Stream& stream) {
  const int32_t heads = (check.hash.order - 1) * check.hash.heads_per_order;
  launch(check_kernel, {unsigned(check_blocks_for(check.batch)), kCheckThreads}, stream, check);
  launch(polynomial ? hash_kernel<true> : hash_kernel<false>,
         grid_over(check.batch.tokens * heads, stream), stream, Args{check, heads, row_ids});
}

}  // namespace engram::cuda
