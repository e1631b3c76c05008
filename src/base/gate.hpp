// The scalar steps of the gate and the convolution.
#pragma once

#include <cmath>

#include "base/portable.hpp"

namespace engram {

/// A GPU has the inverse root as one instruction, within 2 ulp.
ENGRAM_HD float over_root(float x, float square) {
#ifdef __CUDA_ARCH__
  return x * rsqrtf(square);
#else
  return x / sqrtf(square);
#endif
}

ENGRAM_HD float sigmoid(float x) { return 1.0F / (1.0F + expf(-x)); }
ENGRAM_HD float silu(float x) { return x * sigmoid(x); }

/// All that the gate needs of one stream's key and query, summed over its width.
struct GateSums {
  float key_squares;
  float query_squares;
  float products;  // key * query * both norm weights
};

ENGRAM_HD float gate_of(GateSums sums, float width, float epsilon) {
  float dot = over_root(sums.products, sums.key_squares / width + epsilon);
  dot = over_root(over_root(dot, sums.query_squares / width + epsilon), width);
  if (dot == 0.0F) return 0.5F;
  const float magnitude = fabsf(dot) < 1e-6F ? 1e-6F : fabsf(dot);  // fmaxf would drop a NaN
  return sigmoid(copysignf(sqrtf(magnitude), dot));
}

/// The scalar a with norm(x) = a * x * weight.
ENGRAM_HD float inverse_rms(float squares, float width, float epsilon) {
  return over_root(1.0F, squares / width + epsilon);
}

/// The scalar a with norm(gate * value) = a * value * weight. It makes the convolution's input
/// rank one, so that it is never written and a slot keeps only a and the value.
ENGRAM_HD float norm_scale_of(float gate, float value_squares, float width, float epsilon) {
  return over_root(gate, gate * gate * (value_squares / width) + epsilon);
}

}  // namespace engram
