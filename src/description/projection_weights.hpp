// The one policy for a projection's weights. Every backend gets the same values from it, and only
// lays them out for its GEMM kernels.
//
//   default   The checkpoint's values. FP8 codes are kept, with their scales, wherever the kernels
//             can read them so; all else is dequantized. For FP8 tensor cores, folded_weights.hpp
//             may move those scales into the codes.
//   "fp8"     Each of those values rounded to e4m3, with one scale for the whole matrix: the
//             smallest power of two that clips nothing. One scale is what an FP8 GEMM needs, and a
//             power of two rounds nothing more where the codes are widened.
#pragma once

#include <functional>

#include "description/mixer.hpp"

namespace engram {

/// The FP8 weights that a backend's kernels can read.
struct Fp8Support {
  // They take one scale for each aligned tile of this size.
  int64_t tile_rows;
  int64_t tile_columns;
  // They cannot take a matrix whose last tiles are short.
  bool whole_tiles = false;
  // They decode by moving bits. That needs powers of two from 2^-100 to 2^100, and no NaN codes.
  bool exponent_scales = false;
};

/// Whether such kernels get codes and scales, and not dequantized values. `quantize` is
/// projection="fp8". Only for `exponent_scales` does it read the weights.
bool keeps_fp8(const MixerDescription& mixer, bool quantize, const Fp8Support& support);

/// The aligned inputs that share a scale, if keeps_fp8(); 0 if a whole row does.
int64_t scale_columns(const MixerDescription& mixer, bool quantize);

/// kBf16 or kF16 if all weights are stored as that, so that a wider type would gain nothing; or
/// kNone.
DType stored_half_type(const MixerDescription& mixer);

/// What the weights take by default in a layer of `dtype`, without reading them. FP8 counts as kept
/// if it has a scale for each 32 by 32 or more.
int64_t projection_bytes(const MixerDescription& mixer, DType dtype);

/// Gives a backend the weights, a row for each output, while a mixer is loaded. It holds no copy
/// of them, and any thread may use it.
class ProjectionWeights {
 public:
  /// To quantize, it reads all weights once, and throws for one that is not finite or is past
  /// 2^100. A backend may bring faster decoders.
  ProjectionWeights(const MixerDescription& mixer, bool quantize, int threads,
                    std::function<RowDecoder(Encoding)> decoder_of = nullptr);

  /// The one scale of weights that were quantized here; or 0.
  float matrix_scale() const { return matrix_scale_; }

  /// out: [embed_width] of `dtype`.
  void read_values(int64_t output, DType dtype, void* out) const;

  /// If keeps_fp8(). codes: [embed_width] of e4m3.
  void read_codes(int64_t output, uint8_t* codes) const;

  /// If keeps_fp8(). The scale of every `step`-th input, from the first on.
  void read_scales(int64_t output, int64_t step, float* scales) const;

  /// The largest magnitude among each output's weights; NaN if one is.
  std::vector<float> largest_in_rows(int threads) const;

 private:
  std::vector<float> stored_values(int64_t output) const;
  float largest_in_row(int64_t output) const;
  float largest_weight(int threads) const;

  const MixerDescription& mixer_;
  std::function<RowDecoder(Encoding)> decoder_of_;
  float matrix_scale_ = 0;
};

}  // namespace engram
