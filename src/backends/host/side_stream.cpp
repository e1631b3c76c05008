// Runs a prefetch as a task of the thread pool.
#include <utility>

#include "backends/host/host_backend.hpp"
#include "base/error.hpp"
#include "base/threads.hpp"

namespace engram {
namespace {

class HostSideStream final : public SideStream {
 public:
  void start(Work work, Queue queue) override {
    if (queue.threads == 1) return SideStream::start(work, queue);
    work_ = work;
    queue_ = queue;
    task_.start(run, this, queue.threads);
    started_ = true;
  }

  void join(Queue /*queue*/) override {
    if (std::exchange(started_, false) && !task_.join()) {
      bad_value("pending: its prefetch ran in the process that this one was forked from");
    }
  }

  void drop() noexcept override {
    if (std::exchange(started_, false)) task_.cancel();
  }

 private:
  static void run(void* context) {
    const auto& self = *static_cast<HostSideStream*>(context);
    self.work_.run(self.work_.context, self.queue_);
  }

  Work work_{};
  Queue queue_;
  bool started_ = false;
  Task task_;
};

}  // namespace

std::unique_ptr<SideStream> HostBackend::new_side_stream() {
  return std::make_unique<HostSideStream>();
}

}  // namespace engram
