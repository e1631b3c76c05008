// Copies the batch's arrays, and notes what the slots hold. It runs on the caller's stream, where a
// later write cannot overtake it as it can overtake the fetch. Each row of the grid has one job.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/hash/kernels.hpp"
#include "backends/cuda/hash/touch_batch.cuh"

namespace engram::cuda {
namespace {

struct Args : CheckArgs {
  ArrayCopy copies[std::tuple_size_v<ArrayCopies>];
  unsigned copy_count;
};

template <class Unit>
__device__ void copy_array(const ArrayCopy& copy) {
  for_each_item(copy.bytes / sizeof(Unit),
                [&](int64_t i) { copy.to.as<Unit>()[i] = copy.from.as<const Unit>()[i]; });
}

__global__ void begin_prefetch_kernel(const __grid_constant__ Args args) {
  const Batch& batch = args.batch;
  pdl_wait();
  if (blockIdx.y < args.copy_count) {
    const ArrayCopy& copy = args.copies[blockIdx.y];
    const bool by_words = (reinterpret_cast<uintptr_t>(copy.from.as<void>()) | copy.bytes) % 4 == 0;
    return by_words ? copy_array<uint32_t>(copy) : copy_array<uint8_t>(copy);
  }
  for_each_item(batch.sequences, [&](int64_t b) {
    Touches touches;
    touches.add_entries(batch, b);
    touches.settle();
    Sequence s = sequence_span(batch, b);
    read_history(batch, s);  // the fetch reports its fault
    if (!s.reads_slot) return;
    args.sequences[b].stamp = slot_stamp(batch, args.hash, batch.state.slot(s.slot), s.header);
  });
}

}  // namespace

void begin_prefetch(const CheckArgs& check, const ArrayCopies& copies, const Stream& stream) {
  Args args{check};
  int64_t items = std::max<int64_t>(check.batch.sequences, 1);
  for (const ArrayCopy& copy : copies) {
    if (copy.bytes > 0) args.copies[args.copy_count++] = copy;
    items = std::max(items, copy.bytes / 4);
  }
  // Each slot lies on a page of its own, so few sequences are spread over many multiprocessors.
  Grid grid = grid_over(items, stream);
  if (items <= kWarp * stream.multiprocessors) grid = {unsigned(ceil_div(items, kWarp)), kWarp};
  grid.blocks.y = args.copy_count + (check.batch.state ? 1 : 0);
  launch(begin_prefetch_kernel, grid, stream, args);
}

}  // namespace engram::cuda
