// What lets this folder compile for the host and for CUDA alike.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define ENGRAM_HD __host__ __device__ __forceinline__
#else
#define ENGRAM_HD inline
#endif

#ifdef __CUDA_ARCH__
#define ENGRAM_NO_UNROLL _Pragma("unroll 1")
#else
#define ENGRAM_NO_UNROLL
#endif

namespace engram {

/// Reads at any alignment: files and callers' buffers promise none.
template <class T>
ENGRAM_HD T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
ENGRAM_HD void store(void* to, T value) {
  memcpy(to, &value, sizeof(T));
}

template <class To, class From>
ENGRAM_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&from);
}

ENGRAM_HD constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
ENGRAM_HD constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

ENGRAM_HD constexpr int64_t clamp(int64_t value, int64_t low, int64_t high) {
  if (value < low) return low;
  return value > high ? high : value;
}

/// A position in some memory. On WebGPU `base` is a buffer handle, so the two are kept apart.
struct Address {
  void* base = nullptr;
  int64_t offset = 0;

  ENGRAM_HD explicit operator bool() const { return base != nullptr; }
  ENGRAM_HD Address operator+(int64_t bytes) const { return {base, offset + bytes}; }

  template <class T>
  ENGRAM_HD T* as() const {
    return reinterpret_cast<T*>(static_cast<uint8_t*>(base) + offset);
  }
};

/// A contiguous array of 1-, 4- or 8-byte integers that may be absent.
struct IntArray {
  Address data;
  int32_t element_bytes = 0;  // 0 when absent

  ENGRAM_HD explicit operator bool() const { return element_bytes != 0; }

  ENGRAM_HD int64_t operator[](int64_t i) const {
    if (element_bytes == 8) return data.as<const int64_t>()[i];
    if (element_bytes == 4) return data.as<const int32_t>()[i];
    return data.as<const uint8_t>()[i];
  }
};

/// Which of the `count` spans between rising offsets holds an item; `count` after the last offset.
ENGRAM_HD int64_t span_holding(const IntArray& offsets, int64_t count, int64_t item) {
  int64_t low = 0;
  int64_t high = count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (offsets[middle + 1] > item) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

}  // namespace engram
