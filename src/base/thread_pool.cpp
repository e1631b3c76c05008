#include <algorithm>
#include <chrono>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "base/fork.hpp"
#include "base/portable.hpp"
#include "base/threads.hpp"

namespace engram {
namespace {

/// A layer's steps follow each other faster than a sleeping thread wakes, so a wait spins first.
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

}  // namespace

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

  void enqueue(Task& task, int threads) {
    {
      const std::lock_guard lock(callers_);
      start_workers(threads);
      queue_.push_back(&task);
      task.running_ = true;
      ++queued_;
    }
    wake(1);
  }

  /// Takes a task back, unless a worker has begun it.
  bool withdraw(Task& task) {
    const std::lock_guard lock(callers_);
    if (std::erase(queue_, &task) == 0) return false;
    --queued_;
    task.running_ = false;
    return true;
  }

  // The wait is on the pool's word, since the task may be gone as soon as it has ended.
  void await(const Task& task) {
    if (spin_until([&] { return !task.running_; })) return;
    for (uint32_t ended = tasks_ended_; task.running_; ended = tasks_ended_)
      tasks_ended_.wait(ended);
  }

 private:
  void run_next_task() {
    std::unique_lock lock(callers_);
    if (queue_.empty()) return;
    Task& task = *queue_.front();
    queue_.pop_front();
    --queued_;
    lock.unlock();
    task.run();
    task.running_ = false;
    ++tasks_ended_;
    tasks_ended_.notify_all();
  }

  /// Under callers_.
  void start_workers(int count) {
    try {
      for (; workers_ < count; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads; those that exist and the callers do all the work.
    }
  }

  /// Starts the threads that are missing, and takes a desk.
  Desk& prepare(int seats) {
    const std::lock_guard lock(callers_);
    start_workers(seats);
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
    if (open_desk() == nullptr && queued_ == 0) alarm_.wait(alarm);
    --sleepers_;
  }

  [[noreturn]] void serve() {
    for (;;) {
      Desk* desk = nullptr;
      if (!spin_until([&] { return (desk = open_desk()) != nullptr || queued_ > 0; })) {
        sleep();
      } else if (desk != nullptr) {
        help(*desk);
      } else {
        run_next_task();
      }
    }
  }

  const uint32_t generation_ = fork_generation();
  std::mutex callers_;
  int workers_ = 0;          // under callers_
  std::deque<Task*> queue_;  // likewise
  alignas(128) std::atomic<Desk*> desks_ = nullptr;
  std::atomic<int> queued_ = 0;
  std::atomic<uint32_t> tasks_ended_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::atomic<uint32_t> alarm_ = 0;
};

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

void Task::run() noexcept {
  try {
    body_(context_);
  } catch (...) {
    error_ = std::current_exception();
  }
}

void Task::start(void (*body)(void*), void* context, int threads) {
  body_ = body;
  context_ = context;
  error_ = nullptr;
  generation_ = fork_generation();
  Pool::instance().enqueue(*this, threads);
}

bool Task::join() {
  if (generation_ != fork_generation()) return false;
  Pool& pool = Pool::instance();
  pool.withdraw(*this) ? run() : pool.await(*this);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return true;
}

void Task::cancel() noexcept {
  if (generation_ != fork_generation()) return;
  Pool& pool = Pool::instance();
  if (!pool.withdraw(*this)) pool.await(*this);
}

}  // namespace engram
