// Rows by their ids, dequantized.
#include "backends/cuda/table/dequantize.cuh"

namespace engram::cuda {
namespace {

struct Args : LookupArgs {
  int block_rows;
  bool by_eight;
};

template <class Traits>
__global__ void __launch_bounds__(kRowThreads, kRowBlocksEach)
    lookup_kernel(const __grid_constant__ Args args) {
  __shared__ int64_t rows[kMostRows];
  const int64_t first = int64_t{blockIdx.x} * args.block_rows;
  const int count = clamp(args.count - first, 0, args.block_rows);
  pdl_wait();
  const uint64_t overlay = load_overlay(args);
  if (threadIdx.x < count) rows[threadIdx.x] = args.find(first + threadIdx.x, true);
  dequantize_block<Traits, true>(args, args.by_eight, rows, first, count, overlay);
}

}  // namespace

void dequantize_rows(const LookupArgs& args, const Stream& stream) {
  const int block_rows = rows_in_block(args.count, stream);
  formats::with_table_rows(args.format.encoding, [&]<class Traits>(Traits) {
    launch(lookup_kernel<Traits>, {unsigned(ceil_div(args.count, block_rows)), kRowThreads}, stream,
           Args{args, block_rows, supports_eights<Traits>(args)});
  });
}

}  // namespace engram::cuda
