// NumPy's default generator: O'Neill's seed mixer and PCG64, with Lemire's bounded integers.
#include "checkpoint/numpy_random.hpp"

#include <array>
#include <bit>

namespace engram {
namespace {

using Wide = __uint128_t;

/// A hash whose constant moves on with every use.
struct RunningHash {
  uint32_t constant;
  uint32_t step;

  uint32_t operator()(uint32_t value) {
    value ^= constant;
    constant *= step;
    value *= constant;
    return value ^ (value >> 16);
  }
};

std::array<uint64_t, 4> seed_words(uint32_t seed) {
  RunningHash in{0x43B0D7E5, 0x931E8875};
  std::array<uint32_t, 4> pool{seed};
  for (uint32_t& word : pool) word = in(word);
  for (const uint32_t& from : pool) {
    for (uint32_t& to : pool) {
      if (&to == &from) continue;
      to = 0xCA01F9DD * to - 0x4973F715 * in(from);
      to ^= to >> 16;
    }
  }
  RunningHash out{0x8B51F9DD, 0x58F38DED};
  std::array<uint64_t, 4> words{};
  for (int i = 0; i < 8; ++i) words[i / 2] |= uint64_t{out(pool[i % 4])} << (i % 2 * 32);
  return words;
}

Wide join(uint64_t high, uint64_t low) { return (Wide{high} << 64) | low; }

}  // namespace

std::vector<uint64_t> numpy_integers(uint32_t seed, uint64_t bound, int count) {
  const auto words = seed_words(seed);
  const Wide multiplier = join(0x2360ED051FC65DA4, 0x4385DF649FCCF645);
  const Wide increment = (join(words[2], words[3]) << 1) | 1;
  Wide state = (increment + join(words[0], words[1])) * multiplier + increment;
  std::vector<uint64_t> values;
  while (std::ssize(values) < count) {
    state = state * multiplier + increment;
    const auto folded = static_cast<uint64_t>((state >> 64) ^ state);
    const Wide product = Wide{std::rotr(folded, static_cast<int>(state >> 122))} * bound;
    if (static_cast<uint64_t>(product) >= -bound % bound) values.push_back(product >> 64);
  }
  return values;
}

}  // namespace engram
