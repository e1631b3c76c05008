// The convolution with channels first, in 16-byte accesses whatever the length of a row. The input
// is one flat array. A thread takes an aligned pack of it, with the packs before it that its
// taps reach, which its neighbours have brought into L1. The order of operations is convolve_at's.
#include "backends/cuda/onnx_ops/conv_four_taps.cuh"
#include "backends/cuda/onnx_ops/conv_state.cuh"

namespace engram::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 12;  // of a multiprocessor

struct Args : Checked<ConvOp> {
  bool with_state;
  int32_t length;
  int32_t elements;
};

template <class T>
struct alignas(kTaps * sizeof(T)) Taps {
  T at[kTaps];
};

/// `packs` end with the one at element `at`.
template <class T, int kDilation, int kCount>
__device__ void convolve_pack(const Args& op, uint32_t at, const Pack<T> (&packs)[kCount]) {
  using P = Pack<T>;
  constexpr int kReach = (kTaps - 1) * kDilation;
  float window[kReach + P::kSize];  // from kReach positions before the pack
#pragma unroll
  for (int i = 0; i < kReach + P::kSize; ++i) {
    window[i] = element_of(packs, (kCount - 1) * P::kSize - kReach + i);
  }
  uint32_t row = at / op.length;
  // Once for each row that the pack meets. In a later one, the pack starts at a negative position.
#pragma unroll 1
  for (int position = at - row * op.length; position > -P::kSize; position -= op.length, ++row) {
    const uint32_t channel = row % uint32_t(op.channels);
    const Taps<T> taps = op.weight.as<const Taps<T>>()[channel];
    const float bias = op.bias ? to_float(op.bias.as<const T>()[channel]) : 0.0F;
    if (position < kReach) {
#pragma unroll
      for (int i = 0; i < kReach + P::kSize; ++i) {
        const int entry = position + i;
        if (entry < 0 || entry >= kReach) continue;
        window[i] = op.past ? to_float(op.past.as<const T>()[int64_t{row} * kReach + entry]) : 0.0F;
      }
    }
    Floats<P::kSize> sums;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      float sum = bias;
#pragma unroll
      for (int j = 0; j < kTaps; ++j)
        sum = fmaf(to_float(taps.at[j]), window[i + j * kDilation], sum);
      sums[i] = op.silu ? quick_silu(sum) : sum;
    }
    T* output = op.output.as<T>() + at;
    if (position >= 0 && position <= op.length - P::kSize) return P::of(sums.at).write(output);
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      if (position + i >= 0 && position + i < op.length) output[i] = from_float<T>(sums[i]);
    }
  }
}

template <class T, int kDilation>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    conv_row_packs_kernel(const __grid_constant__ Args op) {
  using P = Pack<T>;
  constexpr int kOlder = ((kTaps - 1) * kDilation + P::kSize - 1) / P::kSize;
  const uint32_t at = (blockIdx.x * kThreads + threadIdx.x) * P::kSize;
  pdl_wait();
  if (op.with_state) write_states<T>(op);
  if (at >= uint32_t(op.elements)) return;

  P packs[kOlder + 1] = {};
#pragma unroll
  for (uint32_t back = 0; back <= kOlder; ++back) {
    const uint32_t distance = back * P::kSize;
    if (at >= distance) packs[kOlder - back] = P::read(op.input.as<const T>() + (at - distance));
  }
  convolve_pack<T, kDilation>(op, at, packs);
}

}  // namespace

bool conv_output_by_row_packs(const Checked<ConvOp>& op, bool with_state, const Stream& stream) {
  const int64_t elements = op.spans.tokens * op.channels;
  const int64_t bytes = bytes_of(op.dtype, elements);
  if (op.channels_last || !has_four_taps(op) || elements > INT32_MAX ||
      !all_aligned(16, bytes, op.input.as<void>(), op.weight.as<void>(), op.output.as<void>())) {
    return false;
  }
  const Args args{op, with_state, int32_t(op.spans.tokens / op.spans.sequences), int32_t(elements)};
  with_four_taps(op, [&]<class T, int kDilation>(T, std::integral_constant<int, kDilation>) {
    launch(conv_row_packs_kernel<T, kDilation>,
           {unsigned(ceil_div(bytes, 16 * kThreads)), kThreads}, stream, args);
  });
  return true;
}

}  // namespace engram::cuda
