// The matrix product of the projection: the layouts of its operands, and its kernels.
//
// The inner axis is cut into steps of 32, and the outputs into panels of 32; one step of one panel
// is a tile. One call of a kernel multiplies some tokens by a block of four panels. It takes a
// chunk of steps at a time, of one panel at a time: that piece of the weights stays in the
// first-level cache while all the tokens pass, and the next piece arrives from memory meanwhile.
// The pieces lie in the order of their use, so the weights are read once, from first to last.
//
// A tile of bfloat16 or e4m3 is [kStep / 2, kPanel, 2], as AMX and AVX-512 BF16 need it. A tile of
// float32 or float16 is [kStep, kPanel].
//
// Every kernel adds a token's products in one order, however many tokens there are, so a token's
// result does not depend on its batch.
#pragma once

#include <algorithm>

#include "backends/cpu/isa.hpp"
#include "backends/cpu/prefetch.hpp"
#include "math/dtype.hpp"

namespace engram::cpu {

constexpr int64_t kStep = 32;
constexpr int64_t kPanel = 32;
constexpr int64_t kTileElements = kStep * kPanel;
constexpr int64_t kBlockPanels = 4;
constexpr int64_t kBlock = kBlockPanels * kPanel;

/// Floats from one token's sums to the next's. With a power of two they would share cache sets.
constexpr int64_t kSumsStride = kBlock + 16;

/// The kernels decode e4m3 by moving bits. That needs scales in this range, and no NaN codes.
constexpr float kSmallestTileScale = 0x1p-100F;
constexpr float kLargestTileScale = 0x1p100F;

/// The place of a tile among those of its block.
constexpr int64_t tile_index(int64_t steps, int64_t chunk_steps, int64_t step, int64_t panel) {
  const int64_t first = step / chunk_steps * chunk_steps;
  return first * kBlockPanels + panel * std::min(chunk_steps, steps - first) + step - first;
}

struct BlockProduct {
  const uint8_t* weights;  // the block's tiles
  const float* scales;     // for e4m3: a power of two for each tile
  DType weight_type;
  int64_t steps;
  int64_t chunk_steps;
  const void* inputs;  // [groups, steps, tokens of a group, kStep]
  int64_t tokens;      // the last group is filled up with zeros
  float* sums;         // [tokens of all groups, kSumsStride]
  bool accumulate;     // whether the sums hold a bias to start from
  void* buffer;        // room for one piece in the type of the inputs
};

struct ProductKernel {
  DType input_type;
  int64_t group_tokens;
  int64_t chunk_steps;
  void (*multiply)(const BlockProduct& product);
};

/// Float32 inputs, and weights of any type.
ProductKernel fma_product(Isa isa);

#ifdef __x86_64__
// Bfloat16 inputs, and weights of bfloat16 or e4m3.
ProductKernel avx512_bf16_product();
ProductKernel amx_product();
#endif

/// Spreads the prefetches of the next piece evenly over the work on this one.
class Lookahead {
 public:
  Lookahead(const uint8_t* next, int64_t bytes, int64_t turns)
      : next_(next),
        end_(next + bytes),
        bytes_a_turn_(round_up(ceil_div(bytes, turns), kCacheLine)) {}

  void turn() {
    const uint8_t* stop = next_ + std::min<int64_t>(bytes_a_turn_, end_ - next_);
    for (; next_ < stop; next_ += kCacheLine) prefetch_line(next_);
  }

 private:
  const uint8_t* next_;
  const uint8_t* end_;
  int64_t bytes_a_turn_;
};

/// A chunk of one panel.
struct Piece {
  const uint8_t* weights;
  const float* scales;
  int64_t first_step;
  int64_t steps;
  float* sums;
  bool accumulate;
  const uint8_t* next;
  int64_t next_bytes;  // 0 for the last: the next block is another thread's

  Lookahead lookahead(int64_t turns) const { return {next, next_bytes, turns}; }
};

inline int64_t count_pieces(const BlockProduct& p) {
  return ceil_div(p.steps, p.chunk_steps) * kBlockPanels;
}

inline Piece piece_at(const BlockProduct& p, int64_t index) {
  const int64_t tile_bytes = bytes_of(p.weight_type, kTileElements);
  const int64_t panel = index % kBlockPanels;
  const int64_t first = index / kBlockPanels * p.chunk_steps;
  const int64_t steps = std::min(p.chunk_steps, p.steps - first);
  const int64_t tile = tile_index(p.steps, p.chunk_steps, first, panel);
  const int64_t tiles_left = p.steps * kBlockPanels - tile - steps;
  return {p.weights + tile * tile_bytes,
          p.scales == nullptr ? nullptr : p.scales + tile,
          first,
          steps,
          p.sums + panel * kPanel,
          p.accumulate || first > 0,
          p.weights + (tile + steps) * tile_bytes,
          std::min(steps, tiles_left) * tile_bytes};
}

}  // namespace engram::cpu
