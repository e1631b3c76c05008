// What the tail's kernels share of a Term: its two scalars, and a thread's weights for it.
#pragma once

#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/mixer/kernels.hpp"

namespace engram::cuda {

/// A stream's gate, and its Term's scale. Where both are zero, a token adds nothing.
struct alignas(8) Gate {
  float gate;
  float scale;
};

__device__ __forceinline__ Gate gate_from(const TailArgs& args, Term term, const Sums& totals) {
  const float gate = gate_of(totals.gate, args.width, args.epsilon);
  if (term == Term::kGated) return {gate, 0};
  if (term == Term::kConvolved) {
    return {gate, norm_scale_of(gate, totals.value_squares, args.width, args.conv_epsilon)};
  }
  if (!args.normalizes_value) return {gate, 1};
  return {gate, inverse_rms(totals.value_squares, args.width, args.epsilon)};
}

/// The term without its convolution, for some columns of a stream.
template <Term kTerm, int kSize>
struct GatedValue {
  Floats<kSize> weight;
  Floats<kSize> offsets;

  __device__ void read(const TailArgs& args, uint32_t stream, uint32_t column) {
    if constexpr (kTerm == Term::kWeighted) {
      weight = Floats<kSize>::read(args.value_weight + column);
      offsets = Floats<kSize>::read(args.offsets + (stream * args.width + column));
    }
  }

  __device__ float operator()(Gate gate, float value, int i) const {
    if (kTerm != Term::kWeighted) return gate.gate * value;
    return (gate.gate + offsets[i]) * (value * gate.scale * weight[i]);
  }
};

}  // namespace engram::cuda
