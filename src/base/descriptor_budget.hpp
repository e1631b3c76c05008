#pragma once

#include <sys/resource.h>

#include <atomic>
#include <cstdint>

namespace engram {

/// Counts the file descriptors that are kept for one purpose, and holds them to one in `share` of
/// those that the program leaves free. It has no lock, so a forked child can use it.
class DescriptorBudget {
 public:
  constexpr explicit DescriptorBudget(int share) : share_(share) {}

  /// Whether a descriptor that was just opened may be kept. If so, it counts until give_back().
  bool take(int descriptor) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    // The kernel gives out the lowest free number, so all below this one are in use.
    if ((share_ - 1) * kept_++ + descriptor < limit.rlim_cur) return true;
    give_back();
    return false;
  }

  void give_back() { --kept_; }

 private:
  uint64_t share_;
  std::atomic<uint64_t> kept_ = 0;
};

}  // namespace engram
