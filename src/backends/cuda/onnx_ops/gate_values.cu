// EngramGate: a block for each stream of a token. Keys and queries pass by L1, which leaves it the
// norm weights and the value, which is needed again once the gate is known.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kThreads = 192;  // at most; small blocks keep many streams in flight

template <class P, class T>
__device__ void gate_stream(const GateOp& op, int64_t item, WarpSums& shared) {
  using Row = Floats<P::kSize>;
  const int64_t token = item / op.streams;
  const int64_t row = item * op.width;
  const int64_t weights = (item - token * op.streams) * op.width;
  const T* value = op.value.as<const T>() + token * op.width;
  const auto weight = [&](Address array, int64_t d) {
    return P::read(array.as<const T>() + weights + d).floats();
  };
  const int64_t first = threadIdx.x * P::kSize;
  const int64_t step = blockDim.x * P::kSize;

  Sums sums;
#pragma unroll 2
  for (int64_t d = first; d < op.width; d += step) {
    sums.add(P::stream(op.key.as<const T>() + row + d).floats(),
             P::stream(op.query.as<const T>() + row + d).floats(), P::read(value + d).floats(),
             weight(op.key_scale, d) * weight(op.query_scale, d));
  }
  const Sums totals = sums.over_block(shared);
  const float gate = gate_of(totals.gate, op.width, op.epsilon);
  const float scale = norm_scale_of(gate, totals.value_squares, op.width, op.epsilon);
#pragma unroll 1
  for (int64_t d = first; d < op.width; d += step) {
    const Row values = P::read(value + d).floats();
    P::of((values * gate).at).write(op.output.as<T>() + row + d);
    if (!op.normed) continue;
    P::of((values * scale * weight(op.conv_scale, d)).at).write(op.normed.as<T>() + row + d);
  }
}

template <class P, class T>
__global__ void __launch_bounds__(kThreads, 6)
    gate_values_kernel(const __grid_constant__ GateOp op) {
  __shared__ WarpSums shared[2];
  pdl_wait();
  int round = 0;
  for (int64_t item = blockIdx.x; item < op.tokens * op.streams; item += gridDim.x) {
    gate_stream<P, T>(op, item, shared[round++ % 2]);
  }
}

}  // namespace

void gate_values(const GateOp& op, const Stream& stream) {
  const bool wide =
      all_aligned(16, bytes_of(op.dtype, op.width), op.key.as<void>(), op.query.as<void>(),
                  op.value.as<void>(), op.key_scale.as<void>(), op.query_scale.as<void>(),
                  op.conv_scale.as<void>(), op.output.as<void>(), op.normed.as<void>());
  const unsigned blocks = std::min<int64_t>(op.tokens * op.streams, INT32_MAX);
  with_pack(op.dtype, wide, [&]<class P, class T>(P, T) {
    launch(gate_values_kernel<P, T>, {blocks, threads_for(op.width / P::kSize, kThreads)}, stream,
           op);
  });
}

}  // namespace engram::cuda
