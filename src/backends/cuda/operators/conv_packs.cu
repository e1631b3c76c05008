// The convolution with channels last and up to four taps. A thread keeps the weights of a pack of
// channels for a run of tokens, and finds the older inputs in L1, where it has just left them.
// The order of operations is convolve_at's, so that both paths agree bit for bit.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/operators/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMostTaps = 4;
constexpr int kLongestRun = 64;

struct Args : Checked<ConvOp> {
  int64_t run;
};

template <class T>
__device__ __noinline__ Pack<T> past_pack(const ConvOp& op, Span s, int64_t position,
                                          int64_t channel) {
  T elements[Pack<T>::kSize];
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) elements[i] = op.sample<T>(s, position, channel + i);
  return load<Pack<T>>(elements);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4) conv_packs_kernel(const __grid_constant__ Args op) {
  using P = Pack<T>;
  using Row = Floats<P::kSize>;
  await_previous();
  const int64_t channel = (int64_t{blockIdx.y} * kThreads + threadIdx.x) * P::kSize;
  if (channel >= op.channels) return;
  const int64_t begin = blockIdx.x * op.run;
  const int64_t end = clamp(begin + op.run, 0, op.spans.tokens);
  T* output = op.output.as<T>() + channel;
  if (!op.is_good()) {
    for (int64_t token = begin; token < end; ++token) P{}.write(output + token * op.channels);
    return;
  }

  Row bias{};
  Row weights[kMostTaps] = {};
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    if (op.bias) bias[i] = to_float(op.bias.as<const T>()[channel + i]);
#pragma unroll
    for (int j = 0; j < kMostTaps; ++j) {
      if (j >= op.kernel) break;
      weights[j][i] = to_float(op.weight.as<const T>()[(channel + i) * op.kernel + j]);
    }
  }

  Span s = op.spans.holding(begin);
  for (int64_t token = begin; token < end; ++token) {
    if (token == s.begin + s.length) s = op.spans.at(s.index + 1);
    const T* input = op.input.as<const T>() + token * op.channels + channel;
    if (token + 4 < end) prefetch(input + 4 * op.channels);
    P inputs[kMostTaps];
#pragma unroll
    for (int j = 0; j < kMostTaps; ++j) {
      if (j >= op.kernel) break;
      const int64_t back = int64_t{op.kernel - 1 - j} * op.dilation;
      const int64_t position = token - s.begin - back;
      inputs[j] = position >= 0 ? P::read(input - back * op.channels)
                                : past_pack<T>(op, s, position, channel);
    }
    Row sum = bias;
#pragma unroll
    for (int j = 0; j < kMostTaps; ++j) {
      if (j >= op.kernel) break;
      const Row x = inputs[j].floats();
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) sum[i] = fmaf(weights[j][i], x[i], sum[i]);
    }
#pragma unroll
    for (float& element : sum.at) element = op.silu ? quick_silu(element) : element;
    P::of(sum.at).write(output + token * op.channels);
  }
}

}  // namespace

bool conv_output_by_packs(const Checked<ConvOp>& op, const Stream& stream) {
  const int64_t row_bytes = bytes_of(op.dtype, op.channels);
  const int64_t across = ceil_div(row_bytes, 16 * kThreads);
  if (!op.channels_last || op.kernel > kMostTaps || across > UINT16_MAX ||
      !all_aligned(16, row_bytes, op.input.as<void>(), op.output.as<void>())) {
    return false;
  }
  const int64_t run =
      clamp(op.spans.tokens * across / (8 * stream.multiprocessors), 1, kLongestRun);
  const dim3 blocks(ceil_div(op.spans.tokens, run), across);
  with_activation(op.dtype, [&]<class T>(T) {
    launch(conv_packs_kernel<T>, {blocks, kThreads}, stream, Args{op, run});
  });
  return true;
}

}  // namespace engram::cuda
