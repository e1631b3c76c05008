// The scalar steps of the gate and the convolution.
#pragma once

#include <cmath>

#include "math/portable.hpp"

namespace engram {

ENGRAM_HD float sigmoid(float x) { return 1.0F / (1.0F + expf(-x)); }
ENGRAM_HD float silu(float x) { return x * sigmoid(x); }

/// All that the gate needs of one stream's key and query, summed over its width.
struct GateSums {
  float key_squares;
  float query_squares;
  float products;  // key * query * both norm weights
};

ENGRAM_HD float gate_of(GateSums sums, float width, float epsilon) {
  const float dot = sums.products / sqrtf(sums.key_squares / width + epsilon) /
                    sqrtf(sums.query_squares / width + epsilon) / sqrtf(width);
  if (dot == 0.0F) return 0.5F;
  const float magnitude = fabsf(dot) < 1e-6F ? 1e-6F : fabsf(dot);  // fmaxf would drop a NaN
  return sigmoid(copysignf(sqrtf(magnitude), dot));
}

/// The scalar a with norm(gate * value) = a * value * weight. It makes the convolution's input
/// rank one, so that it is never written and a slot keeps only a and the value.
ENGRAM_HD float norm_scale_of(float gate, float value_squares, float width, float epsilon) {
  return gate / sqrtf(gate * gate * (value_squares / width) + epsilon);
}

}  // namespace engram
