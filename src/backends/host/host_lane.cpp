// Runs a prefetch on a thread of its own, which the pool's threads then help.
#include <condition_variable>
#include <thread>
#include <utility>

#include "backends/host/host_backend.hpp"
#include "core/error.hpp"
#include "core/fork.hpp"

namespace engram {
namespace {

class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  ~Worker() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    thread_.join();
  }

  bool is_in_this_process() const { return generation_ == fork_generation(); }

  void start(Lane::Work work, Queue queue) {
    {
      const std::lock_guard lock(mutex_);
      work_ = work;
      queue_ = queue;
      busy_ = true;
    }
    changed_.notify_all();
  }

  void join() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !busy_; });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return busy_ || stopping_; });
      if (!busy_) return;
      lock.unlock();
      try {
        work_.run(work_.context, queue_);
      } catch (...) {
        error_ = std::current_exception();
      }
      lock.lock();
      busy_ = false;
      changed_.notify_all();
    }
  }

  const uint32_t generation_ = fork_generation();
  std::mutex mutex_;
  std::condition_variable changed_;
  bool busy_ = false;  // while set, the next three belong to the thread
  Lane::Work work_{};
  Queue queue_;
  std::exception_ptr error_;
  bool stopping_ = false;
  std::thread thread_{[this] { serve(); }};  // last: it uses all of the above
};

class HostLane final : public Lane {
 public:
  HostLane() = default;
  HostLane(const HostLane&) = delete;
  HostLane& operator=(const HostLane&) = delete;
  ~HostLane() override { forget_foreign_worker(); }

  void start(Work work, Queue queue) override {
    if (queue.threads == 1) return Lane::start(work, queue);
    forget_foreign_worker();
    if (!worker_) worker_ = std::make_unique<Worker>();
    worker_->start(work, queue);
    started_ = true;
  }

  void join(Queue /*queue*/) override {
    if (!std::exchange(started_, false)) return;
    if (!worker_->is_in_this_process()) {
      bad_value("pending: its prefetch ran in the process that this one was forked from");
    }
    worker_->join();
  }

 private:
  /// After a fork the thread is not there to be joined, and its mutex may be held for ever.
  void forget_foreign_worker() {
    if (worker_ && !worker_->is_in_this_process()) std::ignore = worker_.release();
  }

  std::unique_ptr<Worker> worker_;
  bool started_ = false;
};

}  // namespace

std::unique_ptr<Lane> HostBackend::new_lane() { return std::make_unique<HostLane>(); }

}  // namespace engram
