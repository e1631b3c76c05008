#include "description/folded_weights.hpp"

#include <algorithm>
#include <numeric>

#include "base/threads.hpp"
#include "description/fp8_codes.hpp"

namespace engram {
namespace {

constexpr double kMostLoss = 0x1p-10;
constexpr double kLeastNorm = 0.125;

// A sum of codes times a band's scale stays far inside float32, before the token's scale applies.
constexpr float kLargestWeight = 0x1p60F;

}  // namespace

struct FoldedWeights::Row {
  std::vector<uint8_t> codes;
  std::vector<float> scales;  // one for each tile
};

/// For each input, summed over some outputs.
struct FoldedWeights::Squares {
  std::vector<double> weights;
  std::vector<double> losses;
};

FoldedWeights::FoldedWeights(const ProjectionWeights& weights, const LayerShape& shape,
                             const Fp8Support& tiles)
    : weights_(&weights),
      inputs_(shape.embed_width()),
      tile_rows_(tiles.tile_rows),
      tile_columns_(tiles.tile_columns),
      scales_(shape.projected_width() / tile_rows_) {}

std::optional<FoldedWeights> FoldedWeights::of(const ProjectionWeights& weights,
                                               const LayerShape& shape, const Fp8Support& tiles,
                                               int threads) {
  FoldedWeights folded(weights, shape, tiles);
  if (!folded.choose_scales(threads)) return {};
  // A key is normalized, so a matrix of small weights counts as much as one of large ones.
  for (int64_t first = 0; first < shape.projected_width(); first += shape.width) {
    if (!folded.is_harmless(first, first + shape.width, threads)) return {};
  }
  return folded;
}

FoldedWeights::Row FoldedWeights::stored_row(int64_t output) const {
  Row row{std::vector<uint8_t>(inputs_), std::vector<float>(inputs_ / tile_columns_)};
  weights_->read_codes(output, row.codes.data());
  weights_->read_scales(output, tile_columns_, row.scales.data());
  return row;
}

void FoldedWeights::fold(const Row& row, float scale, uint8_t* codes) const {
  for (int64_t i = 0; i < inputs_; i += tile_columns_) {
    const float factor = row.scales[i / tile_columns_] / scale;
    rescale_fp8(std::span(row.codes).subspan(i, tile_columns_), factor, codes + i);
  }
}

void FoldedWeights::read_codes(int64_t output, uint8_t* codes) const {
  fold(stored_row(output), scale(output), codes);
}

bool FoldedWeights::choose_scales(int threads) {
  const std::vector<float> largest = weights_->largest_in_rows(threads);
  if (!std::ranges::all_of(largest, [](float x) { return x <= kLargestWeight; })) return false;
  for (size_t band = 0; band < scales_.size(); ++band) {
    scales_[band] =
        fp8_scale_for(std::ranges::max(std::span(largest).subspan(band * tile_rows_, tile_rows_)));
  }
  return true;
}

FoldedWeights::Squares FoldedWeights::measure(int64_t begin, int64_t end) const {
  Squares sums{std::vector<double>(inputs_), std::vector<double>(inputs_)};
  std::vector<uint8_t> folded(inputs_);
  const std::span<const float> values = fp8_values();
  for (int64_t output = begin; output < end; ++output) {
    const Row row = stored_row(output);
    const double folded_scale = scale(output);
    fold(row, scale(output), folded.data());
    for (int64_t first = 0; first < inputs_; first += tile_columns_) {
      const double stored_scale = row.scales[first / tile_columns_];
      for (int64_t i = first; i < first + tile_columns_; ++i) {
        const double weight = values[row.codes[i]] * stored_scale;
        const double loss = weight - values[folded[i]] * folded_scale;
        sums.weights[i] += weight * weight;
        sums.losses[i] += loss * loss;
      }
    }
  }
  return sums;
}

bool FoldedWeights::is_harmless(int64_t begin, int64_t end, int threads) const {
  // Pieces of a fixed size, so that the answer does not depend on the threads.
  constexpr int64_t kPiece = 128;
  std::vector<Squares> pieces(ceil_div(end - begin, kPiece));
  parallel_for(threads, std::ssize(pieces), [&](int64_t piece, int /*worker*/) {
    const int64_t first = begin + piece * kPiece;
    pieces[piece] = measure(first, std::min(first + kPiece, end));
  });
  Squares& all = pieces.front();
  for (const Squares& piece : std::span(pieces).subspan(1)) {
    std::ranges::transform(all.weights, piece.weights, all.weights.begin(), std::plus());
    std::ranges::transform(all.losses, piece.losses, all.losses.begin(), std::plus());
  }
  const double mean = std::reduce(all.weights.begin(), all.weights.end()) / double(inputs_);
  return std::ranges::equal(all.weights, all.losses, [&](double squares, double loss) {
    return loss <= kMostLoss * kMostLoss * squares && squares >= kLeastNorm * kLeastNorm * mean;
  });
}

}  // namespace engram
