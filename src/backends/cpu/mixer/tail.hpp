// The vector kernels of the norms, of the gate and of the convolution in its rank-one form.
#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "base/dtype.hpp"
#include "base/gate.hpp"

namespace engram::cpu {

/// What one tap of the convolution reads for one token and stream: scale * value.
struct TapInput {
  const void* value;  // [width], at any alignment
  float scale;
};

/// One stream of one token.
struct MemoryArgs {
  int64_t width;
  const void* hidden;
  void* out;  // may be hidden
  const void* value;
  float gate;
  int32_t tap_count;       // 0 without a convolution
  const TapInput* inputs;  // [tap_count]
  const float* taps;       // [tap_count] of [width]
  int64_t tap_stride;
};

/// One stream of one token, in a layer that weighs its value.
struct WeighedArgs {
  int64_t width;
  const void* hidden;
  void* out;  // may be hidden
  const void* value;
  float gate;
  float scale;           // of the value's norm
  const float* norm;     // [width], or null
  const float* offsets;  // [width], or null
};

/// Arrays of void are of the activation type that the kernels were chosen for.
struct TailKernels {
  GateSums (*key_sums)(const float* key, const void* query, const float* weight, int64_t size);
  float (*squares)(const void* value, int64_t size);

  /// out = hidden + gate * value + silu(the convolution).
  void (*add_memory)(const MemoryArgs& args);

  /// out = hidden + (gate + offsets) * norm(value).
  void (*add_weighed)(const WeighedArgs& args);

  /// Each of `count` rows of `width` by itself. `weight` has as many elements; `out` may be `rows`.
  void (*normalize_rows)(const void* rows, int64_t count, int64_t width, const float* weight,
                         float epsilon, void* out);
};

TailKernels tail_kernels(Isa isa, DType dtype);

}  // namespace engram::cpu
