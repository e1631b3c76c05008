// How the blocks of a persistent sm90 kernel share the tiles of the result.
#pragma once

#include "base/portable.hpp"

namespace engram::cuda {

/// The operand that the two blocks of a cluster have in common. Each loads half of its k-blocks for
/// both, which takes a third or more of the load off L2.
enum class Multicast : uint8_t { kNone, kWeights, kActivations };

/// A block's tile. Its tokens may reach past the last, and it may have no outputs.
struct Tile {
  int32_t token;   // the first
  int32_t output;  // likewise
  int32_t end;     // of the outputs
  int32_t column;  // its number among the tiles of these tokens
  int32_t part;
};

/// Equal runs of the outputs, of which no tile reaches into two.
struct Parts {
  int32_t count;
  int32_t outputs;  // of each
};

/// Counts in a cluster's tiles, of which cluster c of n takes c, c + n, c + 2n and so on. They go
/// through a band of tokens output by output, so that what runs at one time shares both operands in
/// L2.
struct Tiles {
  int32_t block_tokens;
  int32_t block_outputs;
  Multicast multicast;
  Parts parts;
  int32_t part_tiles = 0;
  int32_t down = 0;    // along the tokens
  int32_t across = 0;  // along the outputs
  int32_t band = 0;    // of `down`

  Tiles(int64_t tokens, Parts outputs, int tokens_each, int outputs_each, Multicast shared,
        int band_tokens)
      : block_tokens(tokens_each), block_outputs(outputs_each), multicast(shared), parts(outputs) {
    down = static_cast<int32_t>(ceil_div(tokens, cluster_tokens()));
    part_tiles = static_cast<int32_t>(ceil_div(parts.outputs, block_outputs));
    across = static_cast<int32_t>(
        ceil_div(parts.count * part_tiles, multicast == Multicast::kActivations ? 2 : 1));
    const int64_t bands = ceil_div(down, ceil_div(band_tokens, cluster_tokens()));
    band = static_cast<int32_t>(ceil_div(down, bands));
  }

  ENGRAM_HD unsigned cluster() const { return multicast == Multicast::kNone ? 1 : 2; }
  ENGRAM_HD int32_t cluster_tokens() const {
    return block_tokens * (multicast == Multicast::kWeights ? 2 : 1);
  }

  /// It fits: the result of more tiles would not fit any GPU's memory.
  ENGRAM_HD int32_t count() const { return down * across; }

  int32_t waves(int multiprocessors) const {
    return static_cast<int32_t>(ceil_div(count(), multiprocessors / cluster()));
  }

  /// As few as do the tiles in those waves.
  unsigned blocks(int multiprocessors) const {
    return static_cast<unsigned>(ceil_div(count(), waves(multiprocessors))) * cluster();
  }

  /// The part of tile `index` that the block of that rank in its cluster makes.
  ENGRAM_HD Tile at(uint32_t index, uint32_t rank) const {
    uint32_t row = 0;
    uint32_t column = index;
    if (down > 1) {  // spares decoding the divisions
      const uint32_t first = index / (band * across) * band;
      const uint32_t rows = first + band <= static_cast<uint32_t>(down) ? band : down - first;
      row = first + (index - first * across) % rows;
      column = (index - first * across) / rows;
    }
    if (multicast == Multicast::kWeights) row = 2 * row + rank;
    if (multicast == Multicast::kActivations) column = 2 * column + rank;
    const int32_t part = parts.count > 1 ? column / part_tiles : 0;
    const int32_t first = (column - part * part_tiles) * block_outputs;
    const int32_t last =
        first + block_outputs < parts.outputs ? first + block_outputs : parts.outputs;
    return {static_cast<int32_t>(row) * block_tokens, part * parts.outputs + first,
            part * parts.outputs + last, static_cast<int32_t>(column), part};
  }
};

}  // namespace engram::cuda
