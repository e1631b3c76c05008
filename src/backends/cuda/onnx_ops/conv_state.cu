// The convolution's new state and its state_update: a thread for each channel of a sequence.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

/// The present may be the past, so a load cannot pass a store. This many go before their stores.
constexpr int kInFlight = 4;

struct Args : Checked<ConvOp> {
  Address state;  // in place of `present`, which leaves write_conv_state the state_update
};

template <class T>
__device__ void write_present(const Args& op, const Span& s, int64_t channel) {
  const int64_t input_stride = op.channels_last ? op.channels : 1;
  const int64_t state_stride = op.state_channels_last ? op.channels : 1;
  const int64_t origin = op.state_index(s.index, 0, channel);
  T* to = op.state.as<T>() + origin;
  const auto append = [&](const T* from, int64_t stride, int count) {
#pragma unroll 1
    for (; count > 0; count -= kInFlight) {
      T entries[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i < count && from != nullptr) entries[i] = *from, from += stride;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i < count) *to = entries[i], to += state_stride;
      }
    }
  };
  const int fresh = clamp(s.length, 0, op.history());
  append(op.past ? op.past.as<const T>() + origin + fresh * state_stride : nullptr, state_stride,
         op.history() - fresh);
  append(op.input.as<const T>() + op.input_index(s, s.length - fresh, channel), input_stride,
         fresh);
}

template <class T>
__global__ void conv_state_kernel(const __grid_constant__ Args op) {
  pdl_wait();
  for_each_item(op.spans.sequences * op.channels, [&](int64_t item) {
    const int64_t b = item / op.channels;
    const int64_t channel = item - b * op.channels;
    const Span s = op.is_good() ? op.spans.at(b) : Span{b, 0, 0};  // which keeps its state
    write_conv_state<T>(op, s, channel);
    if (op.state) write_present<T>(op, s, channel);
  });
}

}  // namespace

void conv_state(const Checked<ConvOp>& op, const Stream& stream) {
  Args args{op, op.present};
  args.present = {};
  launch(op.dtype == DType::kF32 ? conv_state_kernel<uint32_t> : conv_state_kernel<uint16_t>,
         grid_over(op.spans.sequences * op.channels, stream), stream, args);
}

}  // namespace engram::cuda
