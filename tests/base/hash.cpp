#include "base/ngram_hash.hpp"

#include <gtest/gtest.h>

#include <limits>
#include <random>

namespace engram {
namespace {

void expect_floor_remainder(int64_t mix, int64_t size) {
  const int64_t rest = mix % size;
  ASSERT_EQ(HeadRange::of(size, 0).row(mix), rest < 0 ? rest + size : rest) << mix << " % " << size;
}

TEST(Hash, TheRemainderEqualsDivisionAtTheEdges) {
  constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
  for (const int64_t size : {1L, 2L, 3L, 20000003L, 1L << 32, (1L << 62) + 1, kMax}) {
    for (const int64_t mix : {0L, 1L, -1L, size - 1, size, -size, kMax, -kMax - 1}) {
      expect_floor_remainder(mix, size);
    }
  }
}

TEST(Hash, TheRemainderEqualsDivisionAtEveryMagnitude) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): every run is the same
  for (int i = 0; i < 200000; ++i) {
    const int64_t mix = static_cast<int64_t>(random()) >> (random() % 64);
    expect_floor_remainder(mix, static_cast<int64_t>(random() >> (2 + random() % 62)) + 1);
  }
}

TEST(Hash, ProductsWrapInTheIdType) {
  EXPECT_EQ(mix_token<int32_t>(0, 65536, 32768), std::numeric_limits<int32_t>::min());
  EXPECT_EQ(mix_token<int64_t>(1, 65536, 32768), (1L << 31) + 1);
  EXPECT_EQ(mix_token<int64_t>(0, 1L << 62, 6), std::numeric_limits<int64_t>::min());
}

}  // namespace
}  // namespace engram
