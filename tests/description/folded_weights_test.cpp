#include "description/folded_weights.hpp"

#include <gtest/gtest.h>

#include <random>

#include "formats/encoding.hpp"

namespace engram {
namespace {

constexpr int kWidth = 256;
constexpr int kOutputs = 2 * kWidth;
constexpr int kInputs = 128;
constexpr int kBlock = 32;
constexpr int kAcross = kInputs / kBlock;
constexpr Fp8Support kTiles{.tile_rows = 16, .tile_columns = kBlock, .whole_tiles = true};

/// A key and a value of normal codes, with a scale for each block of 32 by 32.
class Folding : public testing::Test {
 protected:
  Folding() {
    std::mt19937 random(5);  // NOLINT(bugprone-random-generator-seed)
    std::normal_distribution<float> normal(0, 64);
    for (uint8_t& code : codes_) code = from_float<E4M3>(normal(random)).bits;
    for (float& scale : scales_) scale = std::ldexp(1.0F, -9 - static_cast<int>(random() % 3));
  }

  /// The relative L2 error of the folded weights, if they are folded.
  std::optional<double> loss() {
    StoredMatrix matrix{.format = {Encoding::kFp8Blocks, kInputs, kBlock, 0, DType::kF32},
                        .rows = kOutputs,
                        .shard_rows = kOutputs,
                        .rows_per_scale = kBlock};
    matrix.shards.resize(1);
    matrix.shards[0][kCodes].data = {codes_.data()};
    matrix.shards[0][kScales].data = {scales_.data()};
    MixerDescription mixer{.shape = {1, kWidth, 2, 1, kInputs}};
    mixer.projection.push_back(matrix);
    const ProjectionWeights weights(mixer, false, 1);
    const auto folded = FoldedWeights::of(weights, mixer.shape, kTiles, 2);
    if (!folded) return {};
    double squares = 0;
    double losses = 0;
    std::vector<uint8_t> row(kInputs);
    for (int output = 0; output < kOutputs; ++output) {
      folded->read_codes(output, row.data());
      for (int i = 0; i < kInputs; ++i) {
        const double weight = to_float(E4M3{code(output, i)}) * scale(output / kBlock, i / kBlock);
        squares += weight * weight;
        losses += std::pow(weight - to_float(E4M3{row[i]}) * folded->scale(output), 2);
      }
    }
    return std::sqrt(losses / squares);
  }

  uint8_t& code(int output, int input) { return codes_[output * kInputs + input]; }
  float& scale(int down, int across) { return scales_[down * kAcross + across]; }

  std::vector<uint8_t> codes_ = std::vector<uint8_t>(size_t{kOutputs} * kInputs);
  std::vector<float> scales_ = std::vector<float>(size_t{kOutputs} / kBlock * kAcross);
};

// Half of a subnormal's step is 2^-10, and the largest weights have a deviation of 32 or more.
constexpr double kRounding = 0x1p-15;

TEST_F(Folding, CloseScalesLoseNextToNothing) { EXPECT_LT(loss().value_or(1), kRounding); }

TEST_F(Folding, ScalesFarApartFoldIfEveryInputHasLargeWeights) {
  for (int down = 0; down < kOutputs / kBlock; ++down) {
    for (int across = 0; across < kAcross; ++across) {
      scale(down, across) = std::ldexp(1.0F, -8 * ((down + across) % kAcross));
    }
  }
  EXPECT_LT(loss().value_or(1), kRounding);
}

TEST_F(Folding, ABlockOfZerosMayHaveAnyScale) {
  for (int i = 0; i < kBlock * kBlock; ++i) code(i / kBlock, i % kBlock) = 0;
  scale(0, 0) = 0x1p127F;
  EXPECT_LT(loss().value_or(1), kRounding);
}

TEST_F(Folding, TheValueMayBeFarSmallerThanTheKey) {
  for (int i = 0; i < kWidth / kBlock * kAcross; ++i) scales_[i] *= 0x1p24F;
  EXPECT_LT(loss().value_or(1), kRounding);
}

TEST_F(Folding, RefusesABlockThatDrownsItsOutputs) {
  scale(9, 2) *= 0x1p24F;
  EXPECT_FALSE(loss());
}

TEST_F(Folding, RefusesAnInputWithSmallWeights) {
  for (int output = kWidth; output < kOutputs; ++output)
    code(output, 77) = from_float<E4M3>(1).bits;
  EXPECT_FALSE(loss());
}

TEST_F(Folding, RefusesScalesThatAreNoPowersOfTwo) {
  scale(3, 1) *= 1.3F;
  EXPECT_FALSE(loss());
}

TEST_F(Folding, RefusesNan) {
  code(300, 3) = 0x7F;
  EXPECT_FALSE(loss());
}

}  // namespace
}  // namespace engram
