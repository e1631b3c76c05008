// The convolution with channels last and up to four taps. A thread takes a pack of channels of a
// chain of tokens that are a dilation apart. Those share their inputs, so it loads each once: a
// round of them at a time, all before it uses any, while the next round is on its way into L2. The
// order of operations is convolve_at's, so that all paths agree bit for bit.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/onnx_ops/conv_state.cuh"

namespace engram::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMostTaps = 4;
constexpr int kResidentBlocks = 3;  // of a multiprocessor
constexpr int kRound = 8;           // tokens
constexpr int kLongestChain = 32;

struct Args : Checked<ConvOp> {
  bool with_state;
  int32_t chain;  // tokens
};

/// The filters of a pack of channels. A shorter kernel leaves out the first taps.
template <class T>
struct Filters {
  using P = Pack<T>;
  using Row = Floats<P::kSize>;

  Row bias{};
  Row weights[kMostTaps] = {};

  __device__ Filters(const ConvOp& op, int64_t channel) {
    if (op.bias) bias = P::read(op.bias.as<const T>() + channel).floats();
    const T* weight = op.weight.as<const T>() + channel * op.kernel;
    if (op.kernel == kMostTaps) {
#pragma unroll
      for (int first = 0; first < kMostTaps * P::kSize; first += P::kSize) {
        const Row some = P::read(weight + first).floats();
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) {
          weights[i % kMostTaps][(first + i) / kMostTaps] = some[i];
        }
      }
      return;
    }
#pragma unroll
    for (int j = 1; j < kMostTaps; ++j) {
      if (j < kMostTaps - op.kernel) continue;
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) {
        weights[j][i] = to_float(weight[(i + 1) * op.kernel + j - kMostTaps]);
      }
    }
  }

  /// `inputs` has one pack for each of kMostTaps.
  __device__ P apply(const ConvOp& op, const P* inputs) const {
    Row sum = bias;
#pragma unroll
    for (int j = 0; j < kMostTaps; ++j) {
      if (j < kMostTaps - op.kernel) continue;
      const Row x = inputs[j].floats();
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) sum[i] = fmaf(weights[j][i], x[i], sum[i]);
    }
#pragma unroll
    for (float& element : sum.at) element = op.silu ? quick_silu(element) : element;
    return P::of(sum.at);
  }
};

/// `position` is negative.
template <class T>
__device__ Pack<T> past_pack(const ConvOp& op, int64_t b, int64_t position, int64_t channel) {
  if (!op.past) return {};
  const T* past = op.past.as<const T>() + op.state_index(b, op.history() + position, channel);
  if (op.state_channels_last) return Pack<T>::read(past);
  T elements[Pack<T>::kSize];
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) elements[i] = past[i * op.history()];
  return load<Pack<T>>(elements);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    conv_packs_kernel(const __grid_constant__ Args op) {
  using P = Pack<T>;
  constexpr int kOlder = kMostTaps - 1;
  const int64_t channel = (int64_t{blockIdx.y} * kThreads + threadIdx.x) * P::kSize;
  const uint32_t phase = blockIdx.x % op.dilation;
  const int64_t step = op.dilation;
  const int64_t stride = step * op.input_width();
  int64_t token = int64_t{blockIdx.x - phase} * op.chain + phase;
  const int64_t end = clamp(token + op.chain * step, 0, op.spans.tokens);
  const auto input_at = [&](int64_t t) {
    return op.input.as<const T>() + t * op.input_width() + channel;
  };
  const auto prefetch_round = [&](int64_t first) {
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      if (first + i * step < end) prefetch(input_at(first) + i * stride);
    }
  };
  if (channel < op.channels) prefetch_round(token);
  pdl_wait();
  if (op.with_state) write_states<T>(op);
  if (channel >= op.channels) return;
  if (!op.is_good()) {
    for (; token < end; token += step)
      P::nan().write(op.output.as<T>() + token * op.channels + channel);
    return;
  }

  const Filters<T> filters(op, channel);
  Span s;
  while (token < end) {  // a round ends with its sequence
    if (token >= s.begin + s.length) s = op.spans.holding(token);
    const int64_t left = clamp(s.begin + s.length, 0, end) - token;
    const T* input = input_at(token);
    T* output = op.output.as<T>() + token * op.channels + channel;
    P inputs[kOlder + kRound] = {};
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      if (i * step < left) inputs[kOlder + i] = P::read(input + i * stride);
    }
#pragma unroll
    for (int back = 1; back <= kOlder; ++back) {
      if (back >= op.kernel) break;
      const int64_t position = token - s.begin - back * step;
      inputs[kOlder - back] = position >= 0 ? P::read(input - back * stride)
                                            : past_pack<T>(op, s.index, position, channel);
    }
    prefetch_round(token + kRound * step);
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      if (i * step >= left) break;
      filters.apply(op, inputs + i).write(output + i * step * op.channels);
      token += step;
    }
  }
}

/// As many tokens as let all blocks run at once, so that each loads its filters once and no last
/// wave leaves the GPU half idle.
int32_t chain_for(const ConvOp& op, int64_t across, const Stream& stream) {
  const int64_t groups = kResidentBlocks * stream.multiprocessors / (across * op.dilation);
  const int64_t chain = ceil_div(op.spans.tokens, std::max<int64_t>(groups, 1) * op.dilation);
  return clamp(chain, kRound, kLongestChain);
}

}  // namespace

bool conv_output_by_packs(const Checked<ConvOp>& op, bool with_state, const Stream& stream) {
  const int64_t row_bytes = bytes_of(op.dtype, op.channels);
  const int64_t across = ceil_div(row_bytes, 16 * kThreads);
  if (!op.channels_last || op.kernel > kMostTaps || across > UINT16_MAX ||
      !all_aligned(16, row_bytes, bytes_of(op.dtype, op.skipped_channels), op.input.as<void>(),
                   op.output.as<void>(), op.weight.as<void>(), op.bias.as<void>(),
                   op.past.as<void>())) {
    return false;
  }
  const Args args{op, with_state, chain_for(op, across, stream)};
  // A group of tokens has a chain for each of its first `dilation`.
  const int64_t group = int64_t{args.chain} * op.dilation;
  const int64_t chains =
      op.spans.tokens / group * op.dilation + clamp(op.spans.tokens % group, 0, op.dilation);
  if (chains > INT32_MAX) return false;
  with_activation(op.dtype, [&]<class T>(T) {
    launch(conv_packs_kernel<T>, {dim3(chains, across), kThreads}, stream, args);
  });
  return true;
}

}  // namespace engram::cuda
