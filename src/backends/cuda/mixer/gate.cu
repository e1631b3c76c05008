// The first half of the tail: a warp for each sequence's slot, blocks that save the history that
// the call overwrites, and a block for each gate.
//
// With few tokens the time is the longest chain of dependent loads. So these three run side by
// side, and a gate does not ask whether its token passes through: it is then just never used.
#include "backends/cuda/mixer/slots.cuh"
#include "backends/cuda/mixer/term.cuh"

namespace engram::cuda {
namespace {

constexpr int kMostThreads = 320;
constexpr int kInFlight = 2;  // packs of each array that a thread loads together

struct Args : TailArgs {
  unsigned slot_blocks;
  unsigned first_gate;  // the blocks between these two save history ...
  unsigned savers;      // ... this many for each sequence
};

template <class P, class T>
__device__ void sum_gate(const TailArgs& args, unsigned item) {
  __shared__ WarpSums shared;
  const int64_t token = item / args.streams;
  const int32_t channel = item % args.streams * args.width;
  const float* weight = args.gate_weight + channel;
  const T* keys = static_cast<const T*>(args.projected) + token * (args.streams + 1) * args.width;
  const T* value = keys + args.streams * args.width;
  const T* query = static_cast<const T*>(args.hidden) + int64_t{item} * args.width;
  const int32_t first = threadIdx.x * P::kSize;
  const int32_t step = blockDim.x * P::kSize;
  if (first * kInFlight < args.width) prefetch(weight + first * kInFlight);
  pdl_wait();

  const bool masked = threadIdx.x == 0 && is_masked(args.batch, token);
  Sums sums;
#pragma unroll 1
  for (int32_t start = first; start < args.width; start += kInFlight * step) {
    P packs[kInFlight][3];
    Floats<P::kSize> weights[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int32_t d = min(start + j * step, args.width - P::kSize);
      packs[j][0] = P::stream(keys + channel + d);
      packs[j][1] = P::stream(query + d);
      packs[j][2] = P::stream(value + d);
      weights[j] = Floats<P::kSize>::read(weight + d);
    }
    // Past the end a thread adds zeros. A branch would put the later loads behind the first sums.
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const auto floats = [&](int i) {
        return (start + j * step < args.width ? packs[j][i] : P{}).floats();
      };
      sums.add(floats(0), floats(1), floats(2), weights[j]);
    }
  }
  const Gate result = gate_from(args, args.term(), sums.over_block(shared));
  if (threadIdx.x != 0) return;
  args.gates[item] = masked ? Gate{} : result;
}

/// A thread for each gate, from what the GEMM has summed.
__device__ void add_tiles(const TailArgs& args, int64_t item) {
  pdl_wait();
  const int64_t tokens = args.batch.tokens;
  const int64_t stream = item / tokens;
  const int64_t token = item % tokens;
  if (stream >= args.streams) return;
  const float4* keys = args.tile_sums + stream * args.stream_tiles * tokens + token;
  const float4* values = args.tile_sums + args.streams * args.stream_tiles * tokens + token;
  const bool masked = args.tokens[token].masked;
  Sums sums;
#pragma unroll 5
  for (int i = 0; i < args.stream_tiles; ++i) {
    const float4 key = keys[i * tokens];
    sums.gate.key_squares += key.x;
    sums.gate.query_squares += key.y;
    sums.gate.products += key.z;
    sums.value_squares += values[i * tokens].x;
  }
  args.gates[token * args.streams + stream] = masked ? Gate{} : gate_from(args, args.term(), sums);
}

template <class P, class T>
__global__ void __launch_bounds__(kMostThreads, 3) gate_kernel(const __grid_constant__ Args args) {
  if (blockIdx.x >= args.first_gate) {
    const unsigned block = blockIdx.x - args.first_gate;
    if (args.stream_tiles == 0) return sum_gate<P, T>(args, block);
    return add_tiles(args, int64_t{block} * blockDim.x + threadIdx.x);
  }
  pdl_wait();
  if (blockIdx.x >= args.slot_blocks) {
    const unsigned saver = blockIdx.x - args.slot_blocks;
    return save_history(args, saver / args.savers, saver % args.savers, args.savers);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.left_count = 0;
  const int64_t b = int64_t{blockIdx.x} * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  if (b <= args.batch.sequences) open_slot(args, b);
}

}  // namespace

void gate(const TailArgs& args, bool makes_gates, const Stream& stream) {
  const Batch& batch = args.batch;
  const int64_t sequences = std::max<int64_t>(batch.sequences, 1);
  const unsigned savers =
      clamp(ceil_div(batch.tokens, sequences), 0, batch.state ? args.history : 0);
  with_pack(args.dtype, args.is_wide(), [&]<class P, class T>(P, T) {
    const unsigned threads = threads_for(ceil_div(args.width, P::kSize * kInFlight), kMostThreads);
    const unsigned slot_blocks = ceil_div(batch.sequences + 1, threads / kWarp);
    const unsigned first_gate = slot_blocks + batch.sequences * savers;
    const int64_t gates = batch.tokens * args.streams;
    const int64_t gate_blocks = args.stream_tiles > 0 ? ceil_div(gates, threads) : gates;
    const int64_t blocks = first_gate + (makes_gates ? gate_blocks : 0);
    if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "launching a block for each gate");
    launch(gate_kernel<P, T>, {unsigned(blocks), threads}, stream,
           Args{args, slot_blocks, first_gate, savers});
  });
}

}  // namespace engram::cuda
