// The tail of many tokens in one read of the keys and the hidden state.
//
// A block takes one stream of a chain: those tokens of a tile that are a dilation apart. Each
// thread has one pack of columns, whose weights stay in registers. So the convolution is three
// running sums, and its input is never stored. Loads go through shared memory, several tokens
// ahead; a thread reads only what it copied itself, so they need no barrier.
//
// The first tokens of a tile or a sequence need gates that the block does not have, and computing
// them again would read hidden states that another block may have overwritten. Those tokens get
// only their gate here, and go on a list for convolve(). Where the GEMM has summed the gates
// (kHasGates) there are no keys to read and no reduction, and only a sequence's first tokens are
// left.
#include <cuda_pipeline_primitives.h>

#include "backends/cuda/mixer/kernels.hpp"
#include "backends/cuda/mixer/term.cuh"

namespace engram::cuda {
namespace {

constexpr int kMostThreads = 640;  // on a multiprocessor too, for their registers
constexpr int kTaps = 4;
constexpr int kLongestChain = 384;
constexpr int kStageRows = 12;  // in all stages: query, value and key, or the first two
// In shorter chains too many tokens are left over, or too few pay for loading the weights.
constexpr int kShortestChain = 8;

// The low bits of a token's flags are its Verdict.
enum Flags : uint8_t { kVerdict = 3, kMasked = 4, kWrites = 8 };

__device__ uint8_t classify(const TailArgs& args, int32_t token, bool lists) {
  const TokenPlan plan = args.tokens[token];
  const Verdict verdict = args.verdicts[plan.sequence];
  const bool writes = args.is_swept(plan);
  const bool in_slot =
      plan.in_snapshot ||
      (plan.slot != nullptr && plan.position + args.batch.state.layout.length >= plan.length);
  if (lists && (!writes || in_slot)) args.left[atomicAdd(args.left_count, 1)] = plan;
  return static_cast<uint8_t>(verdict) | (plan.masked ? kMasked : 0) | (writes ? kWrites : 0);
}

/// The convolution of some columns along a chain.
template <int kSize>
struct Convolution {
  Floats<kSize> taps[kTaps];
  Floats<kSize> partial[kTaps - 1] = {};  // of the next three tokens, the farthest first

  __device__ Convolution(const float* oldest_tap, int64_t channels) {
#pragma unroll
    for (int j = 0; j < kTaps; ++j) taps[j] = Floats<kSize>::read(oldest_tap + j * channels);
  }

  /// Takes the next token's input in column i, and returns its sum.
  __device__ __forceinline__ float operator()(int i, float input) {
    const float sum = partial[2][i] + taps[3][i] * input;
    partial[2][i] = partial[1][i] + taps[2][i] * input;
    partial[1][i] = partial[0][i] + taps[1][i] * input;
    partial[0][i] = taps[0][i] * input;
    return sum;
  }
};

template <class T, bool kHasGates>
__global__ void __launch_bounds__(kMostThreads, 1)
    sweep_kernel(const __grid_constant__ TailArgs args) {
  constexpr int kRows = kHasGates ? 2 : 3;
  constexpr int kStages = kStageRows / kRows;
  using P = Pack<T>;
  using Row = Floats<P::kSize>;
  extern __shared__ uint4 stages[];  // [kStages, kRows, threads]
  __shared__ WarpSums shared[2];
  __shared__ uint8_t flags[kLongestChain];
  __shared__ Gate gates[kHasGates ? kLongestChain : 1];

  const int32_t stream = blockIdx.x % args.streams;
  const int32_t step = args.dilation;
  const int32_t chain = blockIdx.x / args.streams;
  const int32_t begin = chain / step * args.tile + chain % step;
  const int32_t visits = min(args.tile, int32_t(args.batch.tokens) - begin + step - 1) / step;
  const int64_t channels = int64_t{args.streams} * args.width;
  const bool inside = threadIdx.x * P::kSize < args.width;
  const uint32_t column = inside ? threadIdx.x * P::kSize : 0;
  const int64_t channel = int64_t{stream} * args.width + column;

  // The rows of the next token to load, and the thread's places in the stages. They advance by
  // additions, since the kernel is bound by its instructions as much as by DRAM.
  const int64_t hidden_step = step * channels;
  const int64_t projected_step = step * (channels + args.width);
  const T* next_query = static_cast<const T*>(args.hidden) + begin * channels + stream * args.width;
  const T* next_value =
      static_cast<const T*>(args.projected) + begin * (channels + args.width) + channels;
  const int32_t value_to_key = stream * args.width - channels;
  const uint32_t stage_packs = kRows * blockDim.x;
  uint32_t to = threadIdx.x;
  uint32_t from = threadIdx.x;
  const auto advance = [&](uint32_t& place) {
    place += stage_packs;
    if (place >= kStages * stage_packs) place = threadIdx.x;
  };
  const auto start_loads = [&](int32_t visit) {
    if (visit < visits) {
      __pipeline_memcpy_async(stages + to, next_query + column, 16);
      __pipeline_memcpy_async(stages + to + blockDim.x, next_value + column, 16);
      if (!kHasGates)
        __pipeline_memcpy_async(stages + to + 2 * blockDim.x, next_value + value_to_key + column,
                                16);
    }
    __pipeline_commit();
    next_query += hidden_step;
    next_value += projected_step;
    advance(to);
  };
  // The launch before this one only opens the slots, so the keys and hidden states are there.
  for (int32_t visit = 0; visit < kStages - 1; ++visit) start_loads(visit);
  const Row weight = Row::read(args.gate_weight + channel);
  Convolution<P::kSize> convolve(args.tap_weights + channel, channels);
  const auto item_at = [&](int32_t visit) {
    return int64_t{max(begin + visit * step, 0)} * args.streams + stream;
  };
  const auto gate_at = [&](int32_t visit) { return args.gates[item_at(visit)]; };
  const auto report_gate = [&](int32_t visit, Verdict verdict, Gate gate) {
    if (args.out_gates != nullptr) args.out_gates[item_at(visit)] = gate_for(verdict, gate.gate);
  };
  pdl_wait();
  for (int32_t visit = threadIdx.x; visit < visits; visit += blockDim.x) {
    const uint8_t flag = classify(args, begin + visit * step, stream == 0);
    flags[visit] = flag;
    if (kHasGates) gates[visit] = gate_at(visit);
    if (kHasGates) report_gate(visit, static_cast<Verdict>(flag & kVerdict), gates[visit]);
  }

  if constexpr (kHasGates) {  // the chain's history
#pragma unroll
    for (int32_t visit = 1 - kTaps; visit < 0; ++visit) {
      const int64_t token = max(begin + visit * step, 0);
      const T* values =
          static_cast<const T*>(args.projected) + token * (channels + args.width) + channels;
      const Row input = P::stream(values + column).floats() * gate_at(visit).scale;
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) convolve(i, input[i]);
    }
    __syncthreads();  // for the flags
  }
  T* next_out = static_cast<T*>(args.out) + begin * channels + stream * args.width;
#pragma unroll 1
  for (int32_t visit = 0; visit < visits; ++visit, next_out += hidden_step) {
    start_loads(visit + kStages - 1);
    __pipeline_wait_prior(kStages - 1);
    const uint4* stage = stages + from;
    advance(from);
    const P hidden{stage[0]};
    const Row value = P{stage[blockDim.x]}.floats();
    Row out = hidden.floats();
    Gate gate;
    if constexpr (kHasGates) {
      gate = gates[visit];
    } else {
      Sums sums;
      if (inside) sums.add(P{stage[2 * blockDim.x]}.floats(), out, value, weight);
      gate = gate_from(args, Term::kConvolved, sums.over_block(shared[visit % 2]));
    }

    const uint8_t flag = flags[visit];
    const auto verdict = static_cast<Verdict>(flag & kVerdict);
    if (verdict != Verdict::kRuns || (flag & kMasked)) gate = {};
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      out[i] += gate.gate * value[i] + quick_silu(convolve(i, gate.scale * value[i]));
    }
    if (inside && (flag & kWrites)) {
      output_for(verdict, P::of(out.at), hidden).write(next_out + column);
    }
    if (!kHasGates && threadIdx.x == 0) {
      args.gates[item_at(visit)] = gate;
      report_gate(visit, verdict, gate);
    }
  }
}

int shared_bytes_of(int threads) { return kStageRows * threads * sizeof(uint4); }

}  // namespace

int32_t sweep_tile(const TailArgs& args, const Stream& stream) {
  const int threads = args.row_threads();
  if (!args.is_wide() || threads > kMostThreads || args.taps != kTaps) return 0;
  const int blocks_each =
      std::min(std::max(kMostThreads / threads, 1), stream.shared_bytes / shared_bytes_of(threads));
  if (blocks_each == 0) return 0;
  // Whole waves of equal chains, as long as they can be.
  const int64_t chains = args.dilation;
  const int64_t tiles =
      std::max<int64_t>(blocks_each * stream.multiprocessors / (args.streams * chains), 1);
  const int64_t waves = ceil_div(args.batch.tokens, tiles * chains * kLongestChain);
  const int64_t visits = ceil_div(args.batch.tokens, tiles * chains * waves);
  return visits < kShortestChain ? 0 : visits * chains;
}

void sweep(const TailArgs& args, const Stream& stream) {
  const int threads = args.row_threads();
  const unsigned blocks = ceil_div(args.batch.tokens, args.tile) * args.dilation * args.streams;
  with_activation(args.dtype, [&]<class T>(T) {
    // The GEMM sums gates only in 16 bits.
    launch(args.stream_tiles > 0 ? sweep_kernel<T, sizeof(T) == 2> : sweep_kernel<T, false>,
           {blocks, unsigned(threads), shared_bytes_of(threads)}, stream, args);
  });
}

}  // namespace engram::cuda
