// The convolution's new state, its earlier states and its state_update: a thread for each channel
// of a sequence.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {

template <class T>
__device__ void write_present(const ConvOp& op, const Span& s, int64_t channel) {
  // The present may be the past, so a load cannot pass a store. This many go before their stores.
  constexpr int kInFlight = 4;
  const int64_t input_stride = op.channels_last ? op.input_width() : 1;
  const int64_t state_stride = op.state_channels_last ? op.channels : 1;
  const int64_t origin = op.state_index(s.index, 0, channel);
  T* to = op.present.as<T>() + origin;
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

/// Every thread of a grid of one or two dimensions calls this. Unless the present is apart from the
/// past, no thread of that grid may read the past for anything else.
template <class T>
__device__ void write_states(const Checked<ConvOp>& op) {
  const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  const int64_t threads = int64_t{gridDim.y} * gridDim.x * blockDim.x;
#pragma unroll 1
  for (int64_t item = block * blockDim.x + threadIdx.x; item < op.spans.sequences * op.channels;
       item += threads) {
    const int64_t b = item / op.channels;
    const int64_t channel = item - b * op.channels;
    const Span s = op.is_good() ? op.spans.at(b) : Span{b, 0, 0};  // which keeps its state
    write_conv_captures<T>(op, s, channel);
    if (op.present) write_present<T>(op, s, channel);
  }
}

}  // namespace engram::cuda
