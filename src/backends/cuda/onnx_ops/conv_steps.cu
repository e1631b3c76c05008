// The convolution of a few tokens a sequence, as with a draft, where the state is most of the
// bytes. A block moves the state of its channels through shared memory, 16 bytes at a time in
// either layout, and there a thread steps one channel from token to token. No other block reads
// that state, so it may be replaced in the same launch. The order of operations is convolve_at's.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMostSteps = 8;
constexpr int kMostTaps = 4;
constexpr int kMostHistory = 16;

/// Calls `visit` with the places, in the tile and in the state, of this thread's packs.
template <class T, class Visit>
__device__ void for_each_pack(const ConvOp& op, int64_t b, int64_t first, const Visit& visit) {
  const uint32_t channels = clamp(op.channels - first, 0, kThreads);
  const uint32_t size = uint32_t(op.history()) * (op.state_channels_last ? kThreads : channels);
  const int64_t origin = op.state_index(b, 0, first);
#pragma unroll 1
  for (uint32_t i = threadIdx.x * Pack<T>::kSize; i < size; i += kThreads * Pack<T>::kSize) {
    if (!op.state_channels_last) {
      visit(i, origin + i);
    } else if (i % kThreads < channels) {
      visit(i, origin + i / kThreads * op.channels + i % kThreads);
    }
  }
}

/// The filter of one channel.
template <class T>
struct Channel {
  float bias = 0;
  T weights[kMostTaps] = {};  // newest tap first

  __device__ Channel(const ConvOp& op, int64_t channel) {
    if (op.bias) bias = to_float(op.bias.as<const T>()[channel]);
    const T* newest = op.weight.as<const T>() + (channel + 1) * op.kernel - 1;
#pragma unroll
    for (int j = 0; j < kMostTaps; ++j) {
      if (j < op.kernel) weights[j] = newest[-j];
    }
  }

  /// The output for input x, which then joins the state: `entries`, oldest first, `stride` apart.
  __device__ T step(const ConvOp& op, T x, T* entries, int stride) const {
    const int history = op.history();
    float sum = bias;
#pragma unroll
    for (int j = kMostTaps - 1; j > 0; --j) {
      if (j >= op.kernel) continue;
      const T older = entries[(history - j * op.dilation) * stride];
      sum = fmaf(to_float(weights[j]), to_float(older), sum);
    }
    sum = fmaf(to_float(weights[0]), to_float(x), sum);
#pragma unroll 4
    for (int i = 1; i < history; ++i, entries += stride) *entries = entries[stride];
    *entries = x;
    return from_float<T>(op.silu ? quick_silu(sum) : sum);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    conv_steps_kernel(const __grid_constant__ Checked<ConvOp> op) {
  __shared__ alignas(16) T tile[kThreads * kMostHistory];
  const int64_t b = blockIdx.y;
  const int64_t first = int64_t{blockIdx.x} * kThreads;
  const bool active = first + threadIdx.x < op.channels;
  const int64_t channel = active ? first + threadIdx.x : first;
  pdl_wait();

  // These copies do not wait for each other, nor do the loads below wait for them.
  for_each_pack<T>(op, b, first, [&](uint32_t in_tile, int64_t in_state) {
    if (!op.past) return Pack<T>{}.write(tile + in_tile);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(tile + in_tile)),
                 "l"(op.past.as<const T>() + in_state)
                 : "memory");
  });
  const Channel<T> filter(op, channel);
  const bool good = op.is_good();
  const Span s = good ? op.spans.at(b) : Span{b, 0, 0};  // which keeps its state
  int64_t at = op.input_index(s, 0, channel);
  T x = op.input.as<const T>()[at];
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();

  const auto write_state = [&](T* state) {
    __syncthreads();
    for_each_pack<T>(op, b, first, [&](uint32_t in_tile, int64_t in_state) {
      Pack<T>::read(tile + in_tile).write(state + in_state);
    });
  };
  T* output = op.output.as<T>() + op.output_index(s, 0, channel);
  T* update = op.state_update.as<T>() + b * op.capacity * op.channels + channel;
  T* entries = tile + threadIdx.x * (op.state_channels_last ? 1 : int(op.history()));
  const int length = s.length;
  const int captured = captured_tokens(op.capture_count, op.capacity, s);
#pragma unroll 1
  for (int t = 0; t < length; ++t) {
    const T current = x;
    const int left = length - 1 - t;
    at += op.channels_last ? op.input_width() : 1;
    if (left > 0) x = op.input.as<const T>()[at];
    if (active) {
      *output = filter.step(op, current, entries, op.state_channels_last ? kThreads : 1);
      if (t < captured) update[t * op.channels] = current;
    }
    output += op.channels_last ? op.channels : 1;
    if (left == 0 || left > op.earlier_states) continue;
    write_state(op.earlier.as<T>() + (op.earlier_states - left) * op.state_elements());
    __syncthreads();  // before the next step changes the tile
  }
  if (op.present) write_state(op.present.as<T>());
#pragma unroll 1
  for (int slot = 0; slot <= op.earlier_states - length && slot < op.earlier_states; ++slot) {
    T* zeros = op.earlier.as<T>() + slot * op.state_elements();
    for_each_pack<T>(op, b, first, [&](uint32_t, int64_t at) { Pack<T>{}.write(zeros + at); });
  }
  if (!active) return;
#pragma unroll 1
  for (int i = captured; i < op.capacity; ++i) update[i * op.channels] = T{};
#pragma unroll 1
  for (int64_t token = b; !good && token < op.spans.tokens; token += op.spans.sequences) {
    op.output.as<T>()[token * op.channels + channel] = from_float<T>(NAN);
  }
}

}  // namespace

bool conv_output_and_state_by_steps(const Checked<ConvOp>& op, const Stream& stream) {
  const auto& [tokens, sequences, offsets] = op.spans;
  const int64_t longest = offsets ? tokens - sequences + 1 : tokens / sequences;
  const int64_t across = ceil_div(op.channels, kThreads);
  if (longest < 1 || longest > kMostSteps || op.kernel < 2 || op.kernel > kMostTaps ||
      op.history() > kMostHistory || sequences > UINT16_MAX || across > INT32_MAX ||
      !all_aligned(16, bytes_of(op.dtype, op.channels), op.past.as<void>(),
                   op.present.as<void>())) {
    return false;
  }
  with_activation(op.dtype, [&]<class T>(T) {
    launch(conv_steps_kernel<T>, {dim3(across, sequences), kThreads}, stream, op);
  });
  return true;
}

}  // namespace engram::cuda
