#include "core/threads.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <fstream>
#include <system_error>
#include <thread>
#include <vector>

#include "core/error.hpp"
#include "core/fork.hpp"
#include "math/portable.hpp"

namespace engram {
namespace {

std::atomic<int> chosen_threads = 0;

/// The CPUs of the affinity mask, or fewer under a container's quota.
int usable_cpus() {
  cpu_set_t set;
  int64_t cpus = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set)
                                                             : std::thread::hardware_concurrency();
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cpus = std::min(cpus, ceil_div(quota, period));
  }
  return static_cast<int>(clamp(cpus, 1, kMaxThreads));
}

/// A layer's stages follow each other faster than a sleeping thread wakes, so a wait spins first.
template <class Done>
bool spin_until(const Done& done) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!done()) {
    if (std::chrono::steady_clock::now() > end) return false;
  }
  return true;
}

struct Job {
  FunctionRef<void(int64_t, int)> body;
  int64_t tasks;
  int seats;  // for helpers; under the pool's mutex
  std::atomic<int64_t> next = 0;
  std::atomic<int> helpers = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;

  void work(int worker) noexcept {
    try {
      for (int64_t task = next++; task < tasks; task = next++) body(task, worker);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
      next = tasks;
    }
  }
};

class Pool {
 public:
  /// Never destroyed, since its threads run until the process ends. A forked child gets its own.
  static Pool& instance() {
    static Pool* pool = nullptr;
    const auto lock = brief_lock();
    if (pool == nullptr || pool->generation_ != fork_generation()) pool = new Pool;
    return *pool;
  }

  void run(Job& job) {
    open(job);
    job.work(0);
    {
      const std::lock_guard lock(mutex_);
      close(job);
    }
    const auto finished = [&] { return job.helpers == 0; };
    if (!spin_until(finished)) {
      std::unique_lock lock(mutex_);
      left_.wait(lock, finished);
    }
  }

 private:
  void open(Job& job) {
    const std::lock_guard lock(mutex_);
    try {
      for (; workers_ < job.seats; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads; those that exist do all the tasks.
    }
    open_.push_back(&job);
    any_open_ = true;
    for (int i = std::min(job.seats, sleepers_); i > 0; --i) opened_.notify_one();
  }

  void close(Job& job) {
    std::erase(open_, &job);
    any_open_ = !open_.empty();
  }

  [[noreturn]] void serve() {
    for (;;) {
      const bool seen = spin_until([&] { return any_open_.load(); });
      std::unique_lock lock(mutex_, std::defer_lock);
      // Blocking on the mutex would put every helper but one to sleep at the start of each job.
      if (!spin_until([&] { return lock.try_lock(); })) lock.lock();
      if (!seen) {
        ++sleepers_;
        opened_.wait(lock, [&] { return !open_.empty(); });
        --sleepers_;
      }
      if (open_.empty()) continue;
      Job& job = *open_.front();
      const int worker = job.seats--;
      if (job.seats == 0) close(job);
      ++job.helpers;
      lock.unlock();
      job.work(worker);
      // The job may be gone as soon as its count is zero.
      if (--job.helpers == 0) {
        lock.lock();
        left_.notify_all();
      }
    }
  }

  const uint32_t generation_ = fork_generation();
  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable left_;
  std::vector<Job*> open_;
  std::atomic<bool> any_open_ = false;
  int workers_ = 0;
  int sleepers_ = 0;
};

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

void parallel_for(int threads, int64_t tasks, FunctionRef<void(int64_t, int)> body) {
  Job job{body, tasks, static_cast<int>(std::min<int64_t>(threads, tasks)) - 1};
  if (job.seats > 0) {
    Pool::instance().run(job);
  } else {
    job.work(0);
  }
  if (job.error) std::rethrow_exception(job.error);
}

void parallel_ranges(int threads, int64_t count, int64_t grain,
                     FunctionRef<void(int64_t, int64_t)> body) {
  // Several pieces a thread even out threads that start late or share a core.
  const int64_t piece = std::max({grain, ceil_div(count, int64_t{threads} * 8), int64_t{1}});
  parallel_for(threads, ceil_div(count, piece), [&](int64_t task, int /*worker*/) {
    body(task * piece, std::min(count, (task + 1) * piece));
  });
}

}  // namespace engram
