// The norm of each row, for layers that have one. A block of the fetch applies it in place to the
// rows that it has just written, so that it is the same code for every format, overlay and source.
#pragma once

#include "backends/cuda/table/dequantize.cuh"
#include "base/gate.hpp"

namespace engram::cuda {

/// By a whole block, on `count` rows of the call from `first` on. Four lanes take a row.
template <class P, class T>
__device__ __forceinline__ void normalize_rows(const RowNorm& norm, T* rows, int64_t first,
                                               int32_t count) {
  constexpr int kLanes = 4;
  constexpr int kHeld = P::kSize > 1 ? 3 : 1;
  constexpr int kStep = kLanes * P::kSize;
  const int32_t first_head = first % norm.heads;
  const int32_t start = threadIdx.x % kLanes * P::kSize;
  const unsigned lanes = 0xFU << (threadIdx.x % kWarp / kLanes * kLanes);
#pragma unroll 1
  for (int32_t r = threadIdx.x / kLanes; r < count; r += kRowThreads / kLanes) {
    T* row = rows + (first + r) * norm.width;
    const float* weights = norm.weights + (first_head + r) % norm.heads * norm.width;
    // A lane holds its first packs, so that a short row takes one trip to L2.
    P held[kHeld];
    Floats<P::kSize> held_weights[kHeld];
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      const int32_t i = start + j * kStep;
      held[j] = i < norm.width ? P::read(row + i) : P{};
      held_weights[j] = Floats<P::kSize>::read(weights + min(i, norm.width - P::kSize));
    }
    float squares = 0;
    const auto add = [&](P pack) {
      const auto x = pack.floats();
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) squares += x[j] * x[j];
    };
#pragma unroll
    for (const P pack : held) add(pack);
#pragma unroll 1
    for (int32_t i = start + kHeld * kStep; i < norm.width; i += kStep) add(P::read(row + i));
    for (int bit = 1; bit < kLanes; bit *= 2) squares += __shfl_xor_sync(lanes, squares, bit);
    const float scale = inverse_rms(squares, norm.width, norm.epsilon);
    const auto write = [&](int32_t i, P pack, const Floats<P::kSize>& weight) {
      P::of((pack.floats() * scale * weight).at).write(row + i);
    };
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      if (const int32_t i = start + j * kStep; i < norm.width) write(i, held[j], held_weights[j]);
    }
#pragma unroll 1
    for (int32_t i = start + kHeld * kStep; i < norm.width; i += kStep) {
      write(i, P::read(row + i), Floats<P::kSize>::read(weights + i));
    }
  }
}

/// After dequantize_block() with the same `first` and `count`.
__device__ __forceinline__ void normalize_block(const RowNorm& norm, const RowArgs& args,
                                                int64_t first, int32_t count) {
  const int32_t each = args.format.width / norm.width;  // dense rows are whole tokens
  const auto as = [&]<class T>(T* rows) {
    if (sizeof(T) == 2 && norm.width % 8 == 0) {
      return normalize_rows<Pack<T>>(norm, rows, first * each, count * each);
    }
    normalize_rows<Pack<T, false>>(norm, rows, first * each, count * each);
  };
  __syncthreads();
  switch (args.dtype) {
    case DType::kBf16: return as(static_cast<Bf16*>(args.out));
    case DType::kF16: return as(static_cast<F16*>(args.out));
    default: return as(static_cast<float*>(args.out));
  }
}

}  // namespace engram::cuda
