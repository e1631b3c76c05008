// FP8 weights whose scales are folded into their codes, for a GEMM on FP8 tensor cores.
//
// Such a GEMM can scale its result, but not the terms of its sums. Scales that are powers of two
// can move into the codes' exponents instead, which leaves one scale for a whole band of outputs.
// All that is lost is what falls among the subnormals. A token's rows are folded in the same way.
//
// Whether that is harmless depends on the weights, so it is measured. For each input of each key's
// and of the value's matrix:
//
//   - Its weights lose at most 2^-10 of their norm. So does the product then, with any rows.
//   - Their norm is at least an eighth of the inputs' root mean square. A token's small elements
//   are
//     rounded by under 2^-17 of its largest, and that one must not meet weights so small that the
//     rounding shows.
#pragma once

#include <optional>

#include "description/projection_weights.hpp"

namespace engram {

/// Any thread may use it.
class FoldedWeights {
 public:
  /// For weights that keeps_fp8() with whole tiles of that size. Reads all of them, and is empty if
  /// folding would not be harmless, or a weight is not finite.
  static std::optional<FoldedWeights> of(const ProjectionWeights& weights, const LayerShape& shape,
                                         const Fp8Support& tiles, int threads);

  /// One for all the outputs of a tile.
  float scale(int64_t output) const { return scales_[output / tile_rows_]; }

  /// codes: [embed_width] of e4m3.
  void read_codes(int64_t output, uint8_t* codes) const;

 private:
  struct Row;
  struct Squares;

  FoldedWeights(const ProjectionWeights& weights, const LayerShape& shape, const Fp8Support& tiles);

  Row stored_row(int64_t output) const;
  void fold(const Row& row, float scale, uint8_t* codes) const;
  bool choose_scales(int threads);
  Squares measure(int64_t begin, int64_t end) const;
  bool is_harmless(int64_t begin, int64_t end, int threads) const;

  const ProjectionWeights* weights_;
  int64_t inputs_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  std::vector<float> scales_;
};

}  // namespace engram
