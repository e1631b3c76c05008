// The tail of many tokens in one read of the keys and the hidden state.
//
// A block takes one stream of a chain: those tokens of a tile that are a dilation apart. Each
// thread has one pack of columns, whose weights stay in registers. So the convolution is three
// running sums, and its input is never stored. Loads go through shared memory, several tokens
// ahead; a thread reads only what it copied itself, so they need no barrier.
//
// The first tokens of a tile or a sequence need gates that the block does not have, and computing
// them again would read hidden states that another block may have overwritten. Those tokens get
// only their gate here, and go on a list for convolve().
#include <cuda_pipeline_primitives.h>

#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/mixer/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kMostThreads = 640;  // on a multiprocessor too, for their registers
constexpr int kTaps = 4;
constexpr int kLongestChain = 512;
constexpr int kStages = 4;
constexpr int kRows = 3;  // of a stage: key, query and value
// In shorter chains too many tokens are left over, or too few pay for loading the weights.
constexpr int kShortestChain = 8;

// The low bits of a token's flags are its Verdict.
enum Flags : uint8_t { kVerdict = 3, kMasked = 4, kWrites = 8 };

__device__ uint8_t classify(const TailArgs& args, int32_t token, bool lists) {
  const TokenPlan plan = args.tokens[token];
  const Verdict verdict = args.verdicts[plan.sequence];
  // Without history there is no list, and is_swept holds for every token.
  const bool writes = args.is_swept(plan);
  const bool in_slot =
      plan.in_snapshot ||
      (plan.slot != nullptr && plan.position + args.batch.state.layout.length >= plan.length);
  if (lists && (!writes || in_slot)) args.left[atomicAdd(args.left_count, 1)] = plan;
  return static_cast<uint8_t>(verdict) | (plan.masked ? kMasked : 0) | (writes ? kWrites : 0);
}

template <class T, bool kConvolves>
__global__ void __launch_bounds__(kMostThreads, 1)
    sweep_kernel(const __grid_constant__ TailArgs args) {
  using P = Pack<T>;
  using Row = Floats<P::kSize>;
  extern __shared__ uint4 stages[];  // [kStages, kRows, threads]
  __shared__ WarpSums shared[2];
  __shared__ uint8_t flags[kLongestChain];

  const int32_t stream = blockIdx.x % args.streams;
  const int32_t step = kConvolves ? args.dilation : 1;
  const int32_t chain = blockIdx.x / args.streams;
  const int32_t begin = chain / step * args.tile + chain % step;
  const int32_t visits = min(args.tile, int32_t(args.batch.tokens) - begin + step - 1) / step;
  const int64_t channels = int64_t{args.streams} * args.width;
  const bool inside = threadIdx.x * P::kSize < args.width;
  const int32_t column = inside ? threadIdx.x * P::kSize : 0;
  const int64_t channel = int64_t{stream} * args.width + column;

  const auto start_loads = [&](int32_t visit) {
    if (visit < visits) {
      const int32_t token = begin + visit * step;
      const T* keys = static_cast<const T*>(args.projected) + token * (channels + args.width);
      const T* query = static_cast<const T*>(args.hidden) + token * channels + channel;
      uint4* stage = stages + visit % kStages * kRows * blockDim.x + threadIdx.x;
      __pipeline_memcpy_async(stage, keys + channel, 16);
      __pipeline_memcpy_async(stage + blockDim.x, query, 16);
      __pipeline_memcpy_async(stage + 2 * blockDim.x, keys + channels + column, 16);
    }
    __pipeline_commit();
  };
  // The launch before this one only opens the slots, so the keys and hidden states are there.
  for (int32_t visit = 0; visit < kStages - 1; ++visit) start_loads(visit);
  const Row weight = Row::read(args.gate_weight + channel);
  Row taps[kTaps];
#pragma unroll
  for (int j = 0; kConvolves && j < kTaps; ++j) {
    taps[j] = Row::read(args.tap_weights + j * channels + channel);
  }
  pdl_wait();
  for (int32_t visit = threadIdx.x; visit < visits; visit += blockDim.x) {
    flags[visit] = classify(args, begin + visit * step, kConvolves && stream == 0);
  }

  Row partial[kTaps - 1] = {};  // of the next three tokens' convolutions, the farthest first
#pragma unroll 1
  for (int32_t visit = 0; visit < visits; ++visit) {
    const int32_t token = begin + visit * step;
    start_loads(visit + kStages - 1);
    __pipeline_wait_prior(kStages - 1);
    const uint4* stage = stages + visit % kStages * kRows * blockDim.x + threadIdx.x;
    const P hidden{stage[blockDim.x]};
    const Row value = P{stage[2 * blockDim.x]}.floats();
    Row out = hidden.floats();
    Sums sums;
    if (inside) sums.add(P{stage[0]}.floats(), out, value, weight);
    Gate gate = sums.finish(shared[visit % 2], args.width, args.epsilon, args.conv_epsilon);

    const uint8_t flag = flags[visit];
    const auto verdict = static_cast<Verdict>(flag & kVerdict);
    if (verdict != Verdict::kRuns || (flag & kMasked)) gate = {};
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      float memory = gate.gate * value[i];
      if constexpr (kConvolves) {
        const float input = gate.scale * value[i];
        memory += quick_silu(partial[2][i] + taps[3][i] * input);
        partial[2][i] = partial[1][i] + taps[2][i] * input;
        partial[1][i] = partial[0][i] + taps[1][i] * input;
        partial[0][i] = taps[0][i] * input;
      }
      out[i] += memory;
    }
    if (inside && (flag & kWrites)) {
      output_for(verdict, P::of(out.at), hidden)
          .write(static_cast<T*>(args.out) + token * channels + channel);
    }
    if (threadIdx.x == 0) {
      const int64_t item = int64_t{token} * args.streams + stream;
      if (kConvolves) args.gates[item] = gate;
      if (args.out_gates != nullptr) args.out_gates[item] = gate_for(verdict, gate.gate);
    }
  }
}

int chains_of(const TailArgs& args) { return args.taps > 0 ? args.dilation : 1; }

int shared_bytes_of(int threads) { return kStages * kRows * threads * sizeof(uint4); }

}  // namespace

int32_t sweep_tile(const TailArgs& args, const Stream& stream) {
  const int threads = args.row_threads();
  if (!args.is_wide() || threads > kMostThreads || (args.taps != 0 && args.taps != kTaps)) return 0;
  const int blocks_each =
      std::min(std::max(kMostThreads / threads, 1), stream.shared_bytes / shared_bytes_of(threads));
  if (blocks_each == 0) return 0;
  // Whole waves of equal chains, as long as they can be.
  const int64_t chains = chains_of(args);
  const int64_t tiles =
      std::max<int64_t>(blocks_each * stream.multiprocessors / (args.streams * chains), 1);
  const int64_t waves = ceil_div(args.batch.tokens, tiles * chains * kLongestChain);
  const int64_t visits = ceil_div(args.batch.tokens, tiles * chains * waves);
  return visits < kShortestChain ? 0 : visits * chains;
}

void sweep(const TailArgs& args, const Stream& stream) {
  const int threads = args.row_threads();
  const unsigned blocks = ceil_div(args.batch.tokens, args.tile) * chains_of(args) * args.streams;
  with_activation(args.dtype, [&]<class T>(T) {
    launch(args.taps > 0 ? sweep_kernel<T, true> : sweep_kernel<T, false>,
           {blocks, unsigned(threads), shared_bytes_of(threads)}, stream, args);
  });
}

}  // namespace engram::cuda
