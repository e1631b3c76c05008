// The loops that all macro-kernels share: over K by KC and over a block's panels, with software
// prefetch of the micro-panels to come. gemm.hpp explains the words.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cpu/gemm/gemm.hpp"
#include "backends/cpu/simd/prefetch.hpp"

namespace engram::cpu {

/// KC steps of one panel of B, and the columns of C that they add to.
struct MicroPanel {
  const uint8_t* weights;
  const float* scales;
  int64_t first_step;
  int64_t steps;
  float* sums;
  bool accumulate;

  /// The matching micro-panel of A, for the group that starts with `token`: [steps, group, kStep].
  template <class Input>
  const Input* inputs(const BlockProduct& p, int64_t token, int64_t group) const {
    return static_cast<const Input*>(p.inputs) + (token * p.steps + first_step * group) * kStep;
  }
};

/// Prefetches the coming micro-panels into L2, evenly over the work on the present one.
///
/// The hardware prefetcher follows a stream only within a page, and only a few lines ahead. So one
/// stream leaves a core waiting for DRAM, and several in one page confuse it. Eight pages read side
/// by side arrive up to 1.8 times as fast as the same pages in a row.
class Prefetcher {
 public:
  static constexpr int64_t kPage = 4096;
  static constexpr int64_t kStreams = 8;

  /// Prefetches `bytes` of each stream in `turns` calls of turn().
  Prefetcher(int64_t bytes, int64_t turns) : lines_(bytes / kCacheLine), turns_(turns) {}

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

/// Calls body(b, prefetcher) for each micro-panel in turn. That calls prefetcher.turn() `passes`
/// times for each of its steps. A whole micro-panel has from one to kStreams pages.
template <class Body>
void for_each_micro_panel(const BlockProduct& p, int64_t kc_steps, int64_t passes,
                          const Body& body) {
  const int64_t tile_bytes = bytes_of(p.weight_type, kTileElements);
  // This many micro-panels are in flight. Each gets a part of each of its pages in each round.
  const int64_t depth = Prefetcher::kStreams * Prefetcher::kPage / (kc_steps * tile_bytes);
  const int64_t part = Prefetcher::kPage / depth;
  const auto prefetch_after = [&](int64_t first, int64_t panel, Prefetcher& prefetcher) {
    for (int64_t ahead = 1; ahead <= depth; ++ahead) {
      if (++panel == p.panels) {
        panel = 0;
        first += kc_steps;
      }
      // Nothing past the last micro-panel: what follows is another thread's.
      const int64_t bytes = std::min(kc_steps, p.steps - first) * tile_bytes;
      for (int64_t at = (depth - ahead) * part; at < bytes; at += Prefetcher::kPage) {
        prefetcher.add_stream(p.weights + (panel * p.steps + first) * tile_bytes + at);
      }
    }
  };
  for (int64_t first = 0; first < p.steps; first += kc_steps) {
    const int64_t steps = std::min(kc_steps, p.steps - first);
    for (int64_t panel = 0; panel < p.panels; ++panel) {
      const int64_t tile = panel * p.steps + first;
      Prefetcher prefetcher(part, passes * steps);
      prefetch_after(first, panel, prefetcher);
      body(
          MicroPanel{p.weights + tile * tile_bytes, p.scales == nullptr ? nullptr : p.scales + tile,
                     first, steps, p.sums + panel * kPanel, p.accumulate || first > 0},
          prefetcher);
    }
  }
}

}  // namespace engram::cpu
