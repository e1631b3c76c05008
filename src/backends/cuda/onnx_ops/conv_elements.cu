// The convolution in any layout and of any kernel size.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

/// With channels first a thread takes this many positions, to pay for finding its row.
constexpr int kPositions = 8;

struct Args : Checked<ConvOp> {
  bool activates;  // in place of `silu`, so that every path has the same arithmetic
  int64_t groups;  // threads along a row: a token's channels, or a channel's positions
  int64_t items;
};

template <class T>
__global__ void conv_output_kernel(const __grid_constant__ Args op) {
  pdl_wait();
  const bool good = op.is_good();
  for_each_item(op.items, [&](int64_t i) {
    T* output = op.output.as<T>();
    if (!good) {  // only a packed call has offsets, and there an item is an element
      output[i] = from_float<T>(NAN);
      return;
    }
    const int64_t row = i / op.groups;
    const int64_t group = i - row * op.groups;
    const Span s = op.channels_last ? op.spans.holding(row) : op.spans.at(row / op.channels);
    const int64_t channel = op.channels_last ? group : row - s.index * op.channels;
    const int64_t step = op.channels_last ? s.length : op.groups;
    for (int64_t p = op.channels_last ? row - s.begin : group; p < s.length; p += step) {
      const float sum = convolve_at<T>(op, s, p, channel);
      output[op.output_index(s, p, channel)] = from_float<T>(op.activates ? quick_silu(sum) : sum);
    }
  });
}

}  // namespace

void conv_output(const Checked<ConvOp>& op, const Stream& stream) {
  Args args{op, op.silu, op.channels, op.spans.tokens * op.channels};
  args.silu = false;
  if (!op.channels_last) {
    args.groups = ceil_div(op.spans.tokens / op.spans.sequences, kPositions);
    args.items = op.spans.sequences * op.channels * args.groups;
  }
  with_activation(op.dtype, [&]<class T>(T) {
    launch(conv_output_kernel<T>, grid_over(args.items, stream), stream, args);
  });
}

}  // namespace engram::cuda
