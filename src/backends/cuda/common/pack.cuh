// The elements that a thread moves at once: 16 bytes where sizes and addresses allow, else one.
#pragma once

#include <type_traits>

#include "base/numbers.hpp"

namespace engram::cuda {

template <int kSize>
struct Floats {
  float at[kSize];

  __device__ float& operator[](int i) { return at[i]; }
  __device__ float operator[](int i) const { return at[i]; }

  __device__ Floats operator*(const Floats& other) const {
    Floats x;
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] = at[i] * other[i];
    return x;
  }

  __device__ Floats operator*(float factor) const {
    Floats x;
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] = at[i] * factor;
    return x;
  }

  /// `from` is aligned to 16 bytes unless there is only one.
  static __device__ Floats read(const float* from) {
    Floats x;
    if constexpr (kSize == 1) {
      x[0] = *from;
    } else {
#pragma unroll
      for (int i = 0; i < kSize; i += 4) {
        const float4 four = *reinterpret_cast<const float4*>(from + i);
        x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
      }
    }
    return x;
  }
};

/// Two 16-bit numbers, the first in the low half.
template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t word) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  }
}

template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T, bool kWide = true>
struct Pack {
  static constexpr int kSize = kWide ? 16 / sizeof(T) : 1;
  using Bits =
      std::conditional_t<kWide, uint4, std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>;

  Bits bits;

  static __device__ Pack read(const void* from) { return {*static_cast<const Bits*>(from)}; }

  /// For data that this multiprocessor needs once. It leaves L1 to the weights.
  static __device__ Pack stream(const void* from) {
    return {__ldcg(static_cast<const Bits*>(from))};
  }

  /// These bits are NaN in every type.
  static __device__ Pack nan() {
    constexpr uint32_t kBits = 0x7FFF7FFF;
    if constexpr (kWide) {
      return {{kBits, kBits, kBits, kBits}};
    } else {
      return {static_cast<Bits>(kBits)};
    }
  }

  __device__ void write(void* to) const { *static_cast<Bits*>(to) = bits; }

  __device__ Floats<kSize> floats() const {
    Floats<kSize> x;
    if constexpr (!kWide) {
      x[0] = to_float(reinterpret_cast<const T&>(bits));
    } else {
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (sizeof(T) == 4) {
          x[i] = __uint_as_float(words[i]);
        } else {
          const float2 pair = unpack_pair<T>(words[i]);
          x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
        }
      }
    }
    return x;
  }

  /// Rounds kSize floats.
  static __device__ Pack of(const float* x) {
    if constexpr (!kWide) {
      const T rounded = from_float<T>(x[0]);
      return {reinterpret_cast<const Bits&>(rounded)};
    } else if constexpr (sizeof(T) == 4) {
      return {{__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]),
               __float_as_uint(x[3])}};
    } else {
      return {{pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3]), pack_pair<T>(x[4], x[5]),
               pack_pair<T>(x[6], x[7])}};
    }
  }
};

/// Rounds eight floats to a 16-byte aligned place.
template <class T>
__device__ __forceinline__ void write_eight(T* to, const Floats<8>& x) {
#pragma unroll
  for (int i = 0; i < 8; i += Pack<T>::kSize) Pack<T>::of(x.at + i).write(to + i);
}

/// store_float() for kernels, whose arrays are aligned.
__device__ __forceinline__ void write_float(DType dtype, void* array, int64_t i, float x) {
  switch (dtype) {
    case DType::kBf16: static_cast<Bf16*>(array)[i] = from_float<Bf16>(x); break;
    case DType::kF16: static_cast<F16*>(array)[i] = from_float<F16>(x); break;
    case DType::kE4M3: static_cast<E4M3*>(array)[i] = from_float<E4M3>(x); break;
    default: static_cast<float*>(array)[i] = x;
  }
}

/// with_activation() for kernels that have no form in float32.
template <class Visit>
void with_half(DType dtype, const Visit& visit) {
  dtype == DType::kBf16 ? visit(Bf16{}) : visit(F16{});
}

/// Calls `visit` with a value of the Pack type for a dtype, and of its element type.
template <class Visit>
void with_pack(DType dtype, bool wide, const Visit& visit) {
  with_activation(dtype, [&]<class T>(T) {
    if (wide) {
      visit(Pack<T, true>{}, T{});
    } else {
      visit(Pack<T, false>{}, T{});
    }
  });
}

}  // namespace engram::cuda
