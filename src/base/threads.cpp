#include "base/threads.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/control_groups.hpp"
#include "base/error.hpp"
#include "base/portable.hpp"

namespace engram {
namespace {

std::atomic<int> chosen_threads = 0;

/// The CPUs of the affinity mask, or fewer under a control group's quota.
int usable_cpus() {
  cpu_set_t set;
  const int64_t cpus = sched_getaffinity(0, sizeof set, &set) == 0
                           ? CPU_COUNT(&set)
                           : std::thread::hardware_concurrency();
  return static_cast<int>(clamp(std::min(cpus, cgroup_cpus()), 1, kMaxThreads));
}

}  // namespace

int default_threads() {
  if (chosen_threads == 0) chosen_threads = usable_cpus();
  return chosen_threads;
}

void expect_thread_count(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    bad_value("threads: {} is not from 1 to {}, or 0 for the default", threads, kMaxThreads);
  }
}

void set_default_threads(int threads) {
  expect_thread_count(threads);
  chosen_threads = threads == 0 ? usable_cpus() : threads;
}

}  // namespace engram
