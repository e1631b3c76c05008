// GatherBlockQuantized of whole rows, in pieces of 16 bytes of output, so that a warp's store
// fills whole sectors. The elements of a piece share a scale.
//
// Rows are random, so this is bound by latency. A thread loads the indices of all its pieces, then
// all their codes and scales, and only then decodes. More pieces a thread would cost resident
// warps.
#include "backends/cuda/common/codes.cuh"
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/onnx_ops/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kInFlight = 2;

template <int kBits>
using Unsigned = std::conditional_t<
    kBits == 64, uint64_t,
    std::conditional_t<kBits == 32, uint32_t, std::conditional_t<kBits == 16, uint16_t, uint8_t>>>;

/// Eight codes. A piece of four leaves the rest unused, and so not computed.
template <int kBits>
__device__ Floats<8> decode(DType type, Unsigned<8 * kBits> codes) {
  if (kBits == 8 && type == DType::kE4M3) {
    return decode_e4m3({uint32_t(codes), uint32_t(uint64_t{codes} >> 32)});
  }
  if (kBits == 4 && type == DType::kE2M1) return decode_e2m1(codes);
  const auto each = [&](DType known) {
    Floats<8> x;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = code_value(known, codes >> (i * kBits) & ((1 << kBits) - 1));
    return x;
  };
  if (kBits == 4 && type == DType::kI4) return each(DType::kI4);
  if (kBits == 8 && type == DType::kE4M3Fnuz) return each(DType::kE4M3Fnuz);
  if (kBits == 8 && type == DType::kE5M2) return each(DType::kE5M2);
  if (kBits == 8 && type == DType::kE5M2Fnuz) return each(DType::kE5M2Fnuz);
  return each(DType::kU8);
}

template <class T, int kBits>
__global__ void __launch_bounds__(kThreads, 12)
    gather_rows_kernel(const __grid_constant__ GatherOp op) {
  constexpr int kSize = Pack<T>::kSize;
  using Codes = Unsigned<kSize * kBits>;
  const uint32_t row_pieces = uint32_t(op.inner) / kSize;
  const int64_t first = int64_t{blockIdx.x} * kThreads * kInFlight;
  const int64_t first_index = first / row_pieces;
  const uint32_t skipped = first - first_index * row_pieces;
  const uint32_t pieces = clamp(op.count * row_pieces - first, 1, kThreads * kInFlight);
  pdl_wait();

  // Pieces past the end and missing rows read something valid, so that no branch parts the loads.
  int64_t rows[kInFlight];
  uint32_t columns[kInFlight];
  const auto load_rows = [&](const auto* indices) {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const uint32_t piece = skipped + min(threadIdx.x + j * kThreads, pieces - 1);
      rows[j] = indices[first_index + piece / row_pieces];
      columns[j] = piece % row_pieces;
    }
  };
  if (op.indices.element_bytes == 8) {
    load_rows(op.indices.data.as<const int64_t>());
  } else {
    load_rows(op.indices.data.as<const int32_t>());
  }
  Codes codes[kInFlight];
  T scales[kInFlight];
  const auto block_of = [&](int j) { return int64_t{columns[j]} * kSize >> op.row.shift; };
#pragma unroll
  for (int j = 0; j < kInFlight; ++j) {
    rows[j] = op.row_named(rows[j]);
    const int64_t row = rows[j] < 0 ? 0 : rows[j];
    codes[j] = op.data.as<const Codes>()[row * row_pieces + columns[j]];
    scales[j] = op.scales.as<const T>()[row * op.row.scale_stride + block_of(j)];
  }
#pragma unroll
  for (int j = 0; j < kInFlight; ++j) {
    const uint32_t piece = threadIdx.x + j * kThreads;
    if (piece >= pieces) break;
    Floats<8> x{};
    if (rows[j] >= 0) {
      const float zero = zero_point_at(op, rows[j] * op.row.zero_stride + block_of(j));
      x = decode<kBits>(op.code_type, codes[j]);
#pragma unroll
      for (float& element : x.at) element = (element - zero) * to_float(scales[j]);
    }
    Pack<T>::of(x.at).write(op.output.as<T>() + (first + piece) * kSize);
  }
}

}  // namespace

bool gather_rows(const GatherOp& op, const Stream& stream) {
  const int64_t blocks =
      ceil_div(op.count * bytes_of(op.dtype, op.inner), 16 * kThreads * kInFlight);
  if (!op.whole_rows || op.inner % 8 != 0 || std::max(op.inner, blocks) > INT32_MAX ||
      !all_aligned(op.bits, op.data.as<void>()) || !all_aligned(16, op.output.as<void>())) {
    return false;
  }
  with_activation(op.dtype, [&]<class T>(T) {
    auto* kernel = op.bits == 8 ? gather_rows_kernel<T, 8> : gather_rows_kernel<T, 4>;
    if (op.bits == 2) kernel = gather_rows_kernel<T, 2>;
    launch(kernel, {unsigned(blocks), kThreads}, stream, op);
  });
  return true;
}

}  // namespace engram::cuda
