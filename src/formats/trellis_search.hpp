// Viterbi's search for the codes of trellis.hpp that come nearest to a row.
//
// A node is what the next state keeps of this one: its low 16 - bits bits. A step gives each node
// the least cost of reaching it. All of a sweep's costs are kept, and the way back is found from
// them again, so the hot loop notes no choices.
#pragma once

#include "formats/trellis.hpp"

namespace engram::trellis {

constexpr int kMostSteps = 256;  // of a sweep, which bounds its memory for rows of any width
constexpr float kLargestValue = 3.453125F;

/// Steps over a run of a ring's positions, which may wrap around.
struct Sweep {
  int first;
  int steps;
  int cut;           // the next sweep starts at the node before this step
  bool is_trial;     // it starts anywhere, and gives no codes; any other gives those before `cut`
  bool closes_ring;  // it must end at the trial's node; any other ends at the cheapest
};

/// A ring must end at the node at which it starts. A trial across the seam chooses that one.
class Ring {
 public:
  ENGRAM_HD Ring(int bits, int width) : width_(width), lead_(64 / bits) {}

  ENGRAM_HD int width() const { return width_; }
  ENGRAM_HD int most_steps() const {
    return width_ > kMostSteps ? kMostSteps : (width_ > 2 * lead_ ? width_ : 2 * lead_);
  }

  ENGRAM_HD Sweep trial() const { return {width_ - lead_ % width_, 2 * lead_, lead_, true, false}; }

  ENGRAM_HD Sweep after(const Sweep& done) const {
    const int first = done.is_trial ? 0 : done.first + done.cut;
    const int left = width_ - first;
    if (left <= kMostSteps) return {first, left, left, false, true};
    return {first, kMostSteps, kMostSteps - lead_, false, false};
  }

 private:
  int width_;
  int lead_;  // steps after which the best ways to all nodes have nearly always merged
};

/// For one number of bits and one width.
class Search {
 public:
  static constexpr int kMostWorkers = 32;

  virtual ~Search() = default;

  /// The rows of a call that keep the device busy.
  virtual int64_t batch_rows() const = 0;

  /// Gives a byte of `codes` for each of the rows' values, which are at most kLargestValue in
  /// magnitude. Calls with different workers may run at once.
  virtual void run(const float* values, int64_t rows, uint8_t* codes, int worker) = 0;
};

}  // namespace engram::trellis
