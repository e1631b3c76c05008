#include "base/threads.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/control_groups.hpp"
#include "base/error.hpp"
#include "base/fork.hpp"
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
  std::atomic<int64_t> next = 0;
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

/// Where a caller offers its job. Helpers come and go without a lock, for which they would queue at
/// the start of every job. A desk is never freed, so a helper that comes too late does no harm.
struct alignas(128) Desk {
  std::atomic<int> seats = 0;    // still free, if positive
  std::atomic<int> helpers = 0;  // counted before they ask for a seat; the job outlives them
  std::atomic<bool> taken = true;
  Job* job = nullptr;  // may be read by whoever got a seat
  Desk* next = nullptr;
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

  void run(Job& job, int seats) {
    Desk& desk = prepare(seats);
    desk.job = &job;
    desk.seats = seats;
    wake(seats);
    job.work(0);
    desk.seats = 0;
    if (!spin_until([&] { return desk.helpers == 0; })) {
      while (const int helpers = desk.helpers) desk.helpers.wait(helpers);
    }
    desk.taken = false;
  }

 private:
  /// Starts the threads that are missing, and takes a desk.
  Desk& prepare(int seats) {
    const std::lock_guard lock(callers_);
    try {
      for (; workers_ < seats; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads; those that exist do all the tasks.
    }
    for (Desk* desk = desks_; desk != nullptr; desk = desk->next) {
      if (!desk->taken.exchange(true)) return *desk;
    }
    return *(desks_ = new Desk{.next = desks_});
  }

  /// The caller wakes them all: a tree of helpers that wake each other takes twice as long.
  void wake(int count) {
    const int sleepers = sleepers_;
    if (sleepers == 0) return;
    ++alarm_;
    if (count >= sleepers) return alarm_.notify_all();
    for (int i = 0; i < count; ++i) alarm_.notify_one();
  }

  Desk* open_desk() const {
    Desk* desk = desks_;
    while (desk != nullptr && desk->seats <= 0) desk = desk->next;
    return desk;
  }

  void help(Desk& desk) {
    ++desk.helpers;
    if (const int seat = desk.seats--; seat > 0) desk.job->work(seat);
    if (--desk.helpers == 0) desk.helpers.notify_all();
  }

  void sleep() {
    const uint32_t alarm = alarm_;
    ++sleepers_;  // first: a caller that opens a desk after the look below then sees a sleeper
    if (open_desk() == nullptr) alarm_.wait(alarm);
    --sleepers_;
  }

  [[noreturn]] void serve() {
    for (;;) {
      Desk* desk = nullptr;
      if (spin_until([&] { return (desk = open_desk()) != nullptr; })) {
        help(*desk);
      } else {
        sleep();
      }
    }
  }

  const uint32_t generation_ = fork_generation();
  std::mutex callers_;
  int workers_ = 0;  // under callers_
  alignas(128) std::atomic<Desk*> desks_ = nullptr;
  std::atomic<int> sleepers_ = 0;
  std::atomic<uint32_t> alarm_ = 0;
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
  Job job{body, tasks};
  if (const int seats = static_cast<int>(std::min<int64_t>(threads, tasks)) - 1; seats > 0) {
    Pool::instance().run(job, seats);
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
