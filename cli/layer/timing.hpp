#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "engram/engram.hpp"

namespace engram::cli {

/// The wall times, in seconds, of calls to one layer.
class Times {
 public:
  explicit Times(const Layer& layer) : layer_(layer) {}

  /// Includes the wait for the device.
  template <class Call>
  void measure(const Call& call) {
    const auto start = std::chrono::steady_clock::now();
    call();
    layer_.check();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    seconds_.push_back(taken.count());
    total_ += taken.count();
  }

  int64_t count() const { return std::ssize(seconds_); }
  double total() const { return total_; }
  double median() { return quantile(0.5); }

  double quantile(double share) {
    const auto at = seconds_.begin() + static_cast<int64_t>(share * (count() - 1));
    std::ranges::nth_element(seconds_, at);
    return *at;
  }

 private:
  const Layer& layer_;
  std::vector<double> seconds_;
  double total_ = 0;
};

template <class Call>
double median_seconds(const Layer& layer, int repeats, const Call& call) {
  Times times(layer);
  for (int i = 0; i < repeats; ++i) times.measure(call);
  return times.median();
}

}  // namespace engram::cli
