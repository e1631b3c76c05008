#include "checkpoint/families/norms.hpp"

#include <cmath>
#include <numeric>

#include "base/error.hpp"

namespace engram {
namespace {

// Of Qwen3.8-Flash-Next's three norms without their 1. The margin is below a third, so a file in
// which only some of the three have it is near neither mean.
constexpr double kReleasedMean = -0.11;
constexpr double kMargin = 0.3;

auto norms_of(MixerDescription& mixer) {
  return std::array{&mixer.key_norm, &mixer.query_norm, &mixer.conv_norm};
}

bool zero_centered_by_mean(MixerDescription& mixer, const std::string& path) {
  double sum = 0;
  size_t count = 0;
  for (const auto* norm : norms_of(mixer)) {
    sum = std::accumulate(norm->begin(), norm->end(), sum);
    count += norm->size();
  }
  const double mean = sum / static_cast<double>(count);
  if (std::abs(mean - kReleasedMean) <= kMargin) return true;
  if (std::abs(mean - 1 - kReleasedMean) <= kMargin) return false;
  bad_checkpoint(
      "{}: nothing tells whether the norms' weights are w or 1 + w, and their mean of {:.2f} is "
      "near neither {:.2f} nor {:.2f}; set zero_centered_norms (--zero-centered-norms) to true if "
      "the 1 is still to be added, and to false if it is in them",
      path, mean, kReleasedMean, kReleasedMean + 1);
}

}  // namespace

void make_norms_whole(MixerDescription& mixer, const std::optional<NormMark>& mark,
                      std::optional<bool> zero_centered, const std::string& path) {
  if (mark && zero_centered && *zero_centered != mark->zero_centered) {
    bad_value("zero_centered_norms: found {}, but by {}, {} has norms that are {}", *zero_centered,
              mark->evidence, path, mark->zero_centered ? "zero-centered" : "whole factors");
  }
  if (mark) zero_centered = mark->zero_centered;
  if (!(zero_centered ? *zero_centered : zero_centered_by_mean(mixer, path))) return;
  for (auto* norm : norms_of(mixer)) {
    for (float& weight : *norm) weight += 1;
  }
}

}  // namespace engram
