// The convolution with channels first, where a channel's positions form a row. A warp takes a piece
// of a row, with neighbouring positions in neighbouring lanes, so that rows of any length and
// alignment are coalesced. Later taps find the inputs in L1. The order of operations is
// convolve_at's.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kPositions = 8;  // of a thread, a warp's width apart
constexpr int kPiece = kWarp * kPositions;

struct Args : ConvOp {
  int32_t length;
  uint32_t row_pieces;
  uint32_t pieces;
};

/// `left` counts the positions from `position` to the row's end. kWhole spares the checks of it.
template <class T, bool kWhole>
__device__ void convolve_piece(const Args& op, uint32_t row, int position, int left) {
  const int64_t channel = row % uint32_t(op.channels);
  const int64_t at = int64_t{row} * op.length + position;
  const T* weight = op.weight.as<const T>() + channel * op.kernel;
  const float bias = op.bias ? to_float(op.bias.as<const T>()[channel]) : 0.0F;
  Floats<kPositions> sums;
#pragma unroll
  for (float& sum : sums.at) sum = bias;
#pragma unroll 1
  for (int back = op.history(); back >= 0; back -= op.dilation) {
    const T* input = op.input.as<const T>() + at - back;
    T x[kPositions] = {};
    // The history is at most a warp's width, so only the first position can reach the past.
    if (position >= back) {
      x[0] = *input;
    } else if (op.past) {
      x[0] = op.past.as<const T>()[(int64_t{row} + 1) * op.history() + position - back];
    }
#pragma unroll
    for (int i = 1; i < kPositions; ++i) {
      if (kWhole || i * kWarp < left) x[i] = input[i * kWarp];
    }
    const float factor = to_float(*weight++);
#pragma unroll
    for (int i = 0; i < kPositions; ++i) sums[i] = fmaf(factor, to_float(x[i]), sums[i]);
  }
  T* output = op.output.as<T>() + at;
#pragma unroll
  for (int i = 0; i < kPositions; ++i) {
    if (!kWhole && i * kWarp >= left) break;
    output[i * kWarp] = from_float<T>(op.silu ? quick_silu(sums[i]) : sums[i]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) conv_rows_kernel(const __grid_constant__ Args op) {
  const uint32_t piece = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp;
  const uint32_t row = piece / op.row_pieces;
  const int begin = (piece - row * op.row_pieces) * kPiece;
  const int position = begin + threadIdx.x % kWarp;
  pdl_wait();
  if (piece >= op.pieces || position >= op.length) return;
  if (op.length - begin >= kPiece) {
    convolve_piece<T, true>(op, row, position, op.length - position);
  } else {
    convolve_piece<T, false>(op, row, position, op.length - position);
  }
}

}  // namespace

bool conv_output_by_rows(const ConvOp& op, const Stream& stream) {
  const int64_t length = op.spans.tokens / op.spans.sequences;
  const int64_t row_pieces = ceil_div(length, kPiece);
  const int64_t pieces = op.spans.sequences * op.channels * row_pieces;
  // A short row costs as much as a whole piece.
  if (op.channels_last || op.history() > kWarp || length < kPiece / 4 ||
      std::max(length, pieces) > INT32_MAX) {
    return false;
  }
  const Args args{op, int32_t(length), uint32_t(row_pieces), uint32_t(pieces)};
  with_activation(op.dtype, [&]<class T>(T) {
    launch(conv_rows_kernel<T>, {unsigned(ceil_div(pieces, kThreads / kWarp)), kThreads}, stream,
           args);
  });
  return true;
}

}  // namespace engram::cuda
