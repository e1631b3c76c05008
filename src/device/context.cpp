#include "device/context.hpp"

#include "base/threads.hpp"

namespace engram {

Context::Context(std::shared_ptr<Backend> backend, int threads)
    : backend_(std::move(backend)),
      device_name_(backend_->name()),
      place_(backend_->place()),
      faults_(backend_->new_fault_flag()),
      pool_(*backend_) {
  set_threads(threads);
}

void Context::set_threads(int threads) {
  expect_thread_count(threads);
  threads_ = threads;
}

Queue Context::queue(engram_stream stream) const {
  const int threads = threads_;
  return {stream, threads == 0 ? default_threads() : threads};
}

void Context::check(bool wait, engram_stream stream) {
  wait ? faults_.check(queue(stream)) : faults_.poll();
}

}  // namespace engram
