// Eight elements of a table's row. Any format works through its traits. The ones specialised here
// load their codes at once where those are aligned.
#pragma once

#include "backends/cuda/common/codes.cuh"
#include "formats/row_formats.hpp"

namespace engram::cuda {

/// read() gives elements i to i + 8 without the tensor's scale. i is a multiple of 8, and so is
/// the format's group; the codes of every row start at a multiple of kAlignment.
template <class Traits>
struct Eight {
  static constexpr int kAlignment = 1;
  static constexpr int kInFlight = 1;  // reads that a thread starts before it needs the first
  static __device__ Floats<8> read(const RowFormat& format, const RowBytes& row, int i) {
    Floats<8> x;
#pragma unroll
    for (int j = 0; j < 8; ++j) x[j] = Traits::element(format, row, i + j);
    return x;
  }
};

template <class T>
struct Eight<PlainRows<T>> {
  static constexpr int kAlignment = sizeof(T) == 1 ? 8 : 16;
  static constexpr int kInFlight = sizeof(T) == 4 ? 2 : 5;
  static __device__ Floats<8> read(const RowFormat& /*format*/, const RowBytes& row, int i) {
    const uint8_t* codes = row.plane[kCodes] + i * sizeof(T);
    if constexpr (sizeof(T) == 1) {
      return decode_e4m3(*reinterpret_cast<const uint2*>(codes));
    } else if constexpr (sizeof(T) == 2) {
      return Pack<T>::read(codes).floats();
    } else {
      return Floats<8>::read(reinterpret_cast<const float*>(codes));
    }
  }
};

template <>
struct Eight<Fp8BlockRows> {
  static constexpr int kAlignment = 8;
  static constexpr int kInFlight = 2;
  static __device__ Floats<8> read(const RowFormat& format, const RowBytes& row, int i) {
    const uint2 codes = *reinterpret_cast<const uint2*>(row.plane[kCodes] + i);
    return decode_e4m3(codes) * group_entry(format, row, kScales, i);
  }
};

template <>
struct Eight<Fp4BlockRows> {
  static constexpr int kAlignment = 4;
  static constexpr int kInFlight = 2;
  static __device__ Floats<8> read(const RowFormat& format, const RowBytes& row, int i) {
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(row.plane[kCodes] + i / 2);
    return decode_e2m1(codes) * group_entry(format, row, kScales, i);
  }
};

}  // namespace engram::cuda
