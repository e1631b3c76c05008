// The storage formats as device code, and eight elements of a row in any of them.
#pragma once

#include "backends/cuda/common/codes.cuh"
#include "formats/encoding.hpp"

namespace engram::cuda {

#define ENGRAM_FOR_CUDA 1
#include "formats/encodings-inl.hpp"

template <class Traits>
concept ReadsEight = requires {
  &Traits::read_eight;
};

/// Elements i to i + 8 without the tensor's scale. i is a multiple of 8, and so is the format's
/// group; the codes of every row start at a multiple of Traits::kAlignment.
template <class Traits>
__device__ __forceinline__ Floats<8> read_eight(const RowFormat& format, const RowBytes& row,
                                                int i) {
  if constexpr (ReadsEight<Traits>) {
    return Traits::read_eight(format, row, i);
  } else {
    Floats<8> x;
#pragma unroll
    for (int j = 0; j < 8; ++j) x[j] = Traits::element(format, row, i + j);
    return x;
  }
}

}  // namespace engram::cuda
