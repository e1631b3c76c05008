// Packing of B, the weights, which is done once when a mixer is loaded.
#pragma once

#include <vector>

#include "backends/cpu/gemm/gemm.hpp"
#include "description/projection_weights.hpp"
#include "mixer/kernels.hpp"

namespace engram::cpu {

/// The type in which B is packed.
struct WeightChoice {
  DType type;
  bool is_rounded = false;  // to e4m3, which the default would not be
};

/// A projection is kept no wider than the layer's type, and narrower where that loses nothing or
/// the caller has asked for it.
WeightChoice choose_weights(const MixerSetup& setup);

/// The projection in the layout of gemm.hpp. Each stream's key and the value are
/// filled up with zeros to whole blocks, so that a block belongs to one of them.
class PackedWeights {
 public:
  PackedWeights(Isa isa, const MixerSetup& setup, const ProjectionWeights& weights, DType type);

  int64_t steps() const { return steps_; }

  /// A macro-kernel's arguments, with those of B filled in.
  BlockProduct product_of(int64_t first_panel, int64_t panels) const;

 private:
  class Packer;

  DType type_;
  int64_t steps_;
  Buffer tiles_;
  std::vector<float> scales_;
};

}  // namespace engram::cpu
