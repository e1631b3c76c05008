// The convolution with channels last and up to four taps. A thread takes a pack of channels of a
// chain of tokens that are a dilation apart. Those share their inputs, so it loads each once, and
// all before it uses any. The order of operations is convolve_at's, so that all paths agree bit
// for bit.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMostTaps = 4;
constexpr int kChain = 8;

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
__global__ void __launch_bounds__(kThreads, 3)
    conv_packs_kernel(const __grid_constant__ Checked<ConvOp> op) {
  using P = Pack<T>;
  constexpr int kOlder = kMostTaps - 1;
  const int64_t channel = (int64_t{blockIdx.y} * kThreads + threadIdx.x) * P::kSize;
  const uint32_t phase = blockIdx.x % op.dilation;
  const int64_t step = op.dilation;
  const int64_t stride = step * op.channels;
  int64_t token = int64_t{blockIdx.x - phase} * kChain + phase;
  const int64_t end = clamp(token + kChain * step, 0, op.spans.tokens);
  pdl_wait();
  if (channel >= op.channels) return;
  if (!op.is_good()) {
    for (; token < end; token += step)
      P::nan().write(op.output.as<T>() + token * op.channels + channel);
    return;
  }

  const Filters<T> filters(op, channel);
  while (token < end) {  // once for each sequence that the chain meets
    const Span s = op.spans.holding(token);
    const int64_t at = token * op.channels + channel;
    const int64_t left = clamp(s.begin + s.length, 0, end) - token;
    const T* input = op.input.as<const T>() + at;
    P inputs[kOlder + kChain] = {};
#pragma unroll
    for (int i = 0; i < kChain; ++i) {
      if (i * step < left) inputs[kOlder + i] = P::read(input + i * stride);
    }
#pragma unroll
    for (int back = 1; back <= kOlder; ++back) {
      if (back >= op.kernel) break;
      const int64_t position = token - s.begin - back * step;
      inputs[kOlder - back] = position >= 0 ? P::read(input - back * stride)
                                            : past_pack<T>(op, s.index, position, channel);
    }
#pragma unroll
    for (int i = 0; i < kChain; ++i) {
      if (i * step >= left) break;
      filters.apply(op, inputs + i).write(op.output.as<T>() + at + i * stride);
      token += step;
    }
  }
}

}  // namespace

bool conv_output_by_packs(const Checked<ConvOp>& op, const Stream& stream) {
  const int64_t row_bytes = bytes_of(op.dtype, op.channels);
  const int64_t across = ceil_div(row_bytes, 16 * kThreads);
  // Each group of kChain dilations has a chain for each of its first tokens.
  const int64_t group = int64_t{kChain} * op.dilation;
  const int64_t chains =
      op.spans.tokens / group * op.dilation + clamp(op.spans.tokens % group, 0, op.dilation);
  if (!op.channels_last || op.kernel > kMostTaps || across > UINT16_MAX || chains > INT32_MAX ||
      !all_aligned(16, row_bytes, op.input.as<void>(), op.output.as<void>(), op.weight.as<void>(),
                   op.bias.as<void>(), op.past.as<void>())) {
    return false;
  }
  with_activation(op.dtype, [&]<class T>(T) {
    launch(conv_packs_kernel<T>, {dim3(chains, across), kThreads}, stream, op);
  });
  return true;
}

}  // namespace engram::cuda
