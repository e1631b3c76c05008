// How the product's kernels go through the weights: piece by piece, with the next ones on their
// way.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cpu/gemm/product.hpp"
#include "backends/cpu/simd/prefetch.hpp"

namespace engram::cpu {

/// A chunk of one panel.
struct Piece {
  const uint8_t* weights;
  const float* scales;
  int64_t first_step;
  int64_t steps;
  float* sums;
  bool accumulate;

  /// What it multiplies of the group that starts with `token`: [steps, group, kStep].
  template <class Input>
  const Input* inputs(const BlockProduct& p, int64_t token, int64_t group) const {
    return static_cast<const Input*>(p.inputs) + (token * p.steps + first_step * group) * kStep;
  }
};

/// Reads coming pieces into the second-level cache, evenly over the work on the present one.
///
/// The hardware follows a stream only within a page, and only a few lines ahead. So one stream
/// leaves a core waiting for memory, and several in one page confuse it. Eight pages read side by
/// side arrive up to 1.8 times as fast as the same pages in a row.
class Lookahead {
 public:
  static constexpr int64_t kPage = 4096;
  static constexpr int64_t kStreams = 8;

  /// Reads `bytes` of each stream in `turns` calls of turn().
  Lookahead(int64_t bytes, int64_t turns) : lines_(bytes / kCacheLine), turns_(turns) {}

  void add_stream(const uint8_t* first) { streams_[count_++] = first; }

  void turn() {
    for (credit_ += lines_; credit_ > 0; credit_ -= turns_, offset_ += kCacheLine) {
      for (int i = 0; i < count_; ++i) prefetch_line(streams_[i] + offset_);
    }
  }

 private:
  std::array<const uint8_t*, kStreams> streams_{};
  int count_ = 0;
  int64_t lines_;
  int64_t turns_;
  int64_t credit_ = 0;
  int64_t offset_ = 0;
};

/// Calls body(piece, lookahead) for each piece in turn. That calls lookahead.turn() `passes` times
/// for each of the piece's steps. A whole piece has from one to kStreams pages.
template <class Body>
void for_each_piece(const BlockProduct& p, int64_t chunk_steps, int64_t passes, const Body& body) {
  const int64_t tile_bytes = bytes_of(p.weight_type, kTileElements);
  // This many pieces are on their way at once. Each gets a part of each page in each round.
  const int64_t depth = Lookahead::kStreams * Lookahead::kPage / (chunk_steps * tile_bytes);
  const int64_t part = Lookahead::kPage / depth;
  const auto read_after = [&](int64_t first, int64_t panel, Lookahead& lookahead) {
    for (int64_t ahead = 1; ahead <= depth; ++ahead) {
      if (++panel == p.panels) {
        panel = 0;
        first += chunk_steps;
      }
      // Nothing past the last piece: what follows is another thread's.
      const int64_t bytes = std::min(chunk_steps, p.steps - first) * tile_bytes;
      for (int64_t at = (depth - ahead) * part; at < bytes; at += Lookahead::kPage) {
        lookahead.add_stream(p.weights + (panel * p.steps + first) * tile_bytes + at);
      }
    }
  };
  for (int64_t first = 0; first < p.steps; first += chunk_steps) {
    const int64_t steps = std::min(chunk_steps, p.steps - first);
    for (int64_t panel = 0; panel < p.panels; ++panel) {
      const int64_t tile = panel * p.steps + first;
      Lookahead lookahead(part, passes * steps);
      read_after(first, panel, lookahead);
      body(Piece{p.weights + tile * tile_bytes, p.scales == nullptr ? nullptr : p.scales + tile,
                 first, steps, p.sums + panel * kPanel, p.accumulate || first > 0},
           lookahead);
    }
  }
}

}  // namespace engram::cpu
