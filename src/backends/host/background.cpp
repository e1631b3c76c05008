#include "backends/host/background.hpp"

#include <condition_variable>
#include <thread>
#include <tuple>
#include <utility>

#include "base/fork.hpp"

namespace engram {

class Background::Thread {
 public:
  Thread() = default;
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;

  ~Thread() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    thread_.join();
  }

  bool is_in_this_process() const { return generation_ == fork_generation(); }

  void start(void (*task)(void*), void* context) {
    {
      const std::lock_guard lock(mutex_);
      task_ = task;
      context_ = context;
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
        task_(context_);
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
  void (*task_)(void*) = nullptr;
  void* context_ = nullptr;
  std::exception_ptr error_;
  bool stopping_ = false;
  std::thread thread_{[this] { serve(); }};  // last: it uses all of the above
};

Background::Background() = default;

Background::~Background() { forget_foreign_thread(); }

void Background::start(void (*task)(void*), void* context) {
  forget_foreign_thread();
  if (!thread_) thread_ = std::make_unique<Thread>();
  thread_->start(task, context);
}

bool Background::join() {
  if (!thread_->is_in_this_process()) return false;
  thread_->join();
  return true;
}

// After a fork the thread is not there to be joined, and its mutex may be held for ever.
void Background::forget_foreign_thread() {
  if (thread_ && !thread_->is_in_this_process()) std::ignore = thread_.release();
}

}  // namespace engram
