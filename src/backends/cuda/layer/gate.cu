// The first half of the tail: a block for each sequence's slot, and one for each gate.
//
// With few tokens the time is the longest chain of dependent loads, so a gate asks nothing about
// its token. Those that are masked or pass through are computed like the rest, and never used.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/layer/slots.cuh"

namespace engram::cuda {
namespace {

constexpr int kMostThreads = 384;
constexpr int kGateThreads = 384;

template <class P, class T>
__global__ void __launch_bounds__(kMostThreads, 3)
    gate_kernel(const __grid_constant__ TailArgs args) {
  __shared__ WarpSums shared;
  const int64_t sequences = args.batch.sequences;
  const bool has_slot = blockIdx.x < sequences;
  const unsigned item = blockIdx.x - sequences;
  const int64_t token = item / args.streams;
  const int32_t stream = item % args.streams;
  const float* weight = args.gate_weight + int64_t{stream} * args.width;
  const int32_t first = threadIdx.x * P::kSize;
  if (!has_slot && first < args.width) prefetch(weight + first);
  await_previous();
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.left_count = 0;
  if (has_slot) return open_slot(args, blockIdx.x);
  if (args.tile > 0) return;

  const T* keys = static_cast<const T*>(args.projected) + token * (args.streams + 1) * args.width;
  const T* key = keys + int64_t{stream} * args.width;
  const T* value = keys + int64_t{args.streams} * args.width;
  const T* query = static_cast<const T*>(args.hidden) + int64_t{item} * args.width;
  Sums sums;
#pragma unroll 2
  for (int32_t d = first; d < args.width; d += blockDim.x * P::kSize) {
    sums.add(P::stream(key + d).floats(), P::stream(query + d).floats(),
             P::stream(value + d).floats(), Floats<P::kSize>::read(weight + d));
  }
  const Gate result = sums.finish(shared, args.width, args.epsilon, args.conv_epsilon);
  if (threadIdx.x == 0) args.gates[item] = result;
}

}  // namespace

void gate(const TailArgs& args, const Stream& stream) {
  const int64_t gates = args.tile > 0 ? 0 : args.batch.tokens * args.streams;
  const int64_t blocks = std::max<int64_t>(args.batch.sequences + gates, 1);
  if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "launching a block for each gate");
  with_pack(args.dtype, args.is_wide(), [&]<class P, class T>(P, T) {
    launch(gate_kernel<P, T>, {unsigned(blocks), threads_for(args.width / P::kSize, kGateThreads)},
           stream, args);
  });
}

}  // namespace engram::cuda
