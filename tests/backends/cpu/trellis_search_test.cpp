#include "backends/cpu/table/trellis_search.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "support.hpp"

namespace engram::cpu {
namespace {

class TrellisSearch : public IsaTest {};

// With 2 bits a vector's nodes come from several, and with 5 from one.
TEST_P(TrellisSearch, ARingComesNearTheLeastErrorOfItsBits) {
  constexpr int kWidth = 64;
  std::mt19937 random(5);  // NOLINT(bugprone-random-generator-seed)
  std::vector<float> row(kWidth);
  for (float& x : row)
    x = std::clamp(std::normal_distribution<float>(0, 0.9F)(random), -2.5F, 2.5F);
  for (const int bits : {2, 5}) {
    std::vector<uint8_t> codes(kWidth);
    new_trellis_search(GetParam(), bits, kWidth)->run(row.data(), 1, codes.data(), 0);
    uint32_t state = 0;
    for (const uint8_t code : codes) state = trellis::next_state(state, bits, code);
    double squares = 0;
    for (int i = 0; i < kWidth; ++i) {
      state = trellis::next_state(state, bits, codes[i]);
      squares += std::pow(trellis::value_of(state) - row[i], 2);
    }
    EXPECT_LT(std::sqrt(squares / kWidth), 1.3 * std::exp2(-bits)) << bits << " bits";
  }
}

ENGRAM_FOR_EVERY_ISA(TrellisSearch);

}  // namespace
}  // namespace engram::cpu
