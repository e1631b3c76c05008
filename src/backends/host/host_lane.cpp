// Runs a prefetch on a thread of its own, which the pool's threads then help.
#include <utility>

#include "backends/host/background.hpp"
#include "backends/host/host_backend.hpp"
#include "base/error.hpp"

namespace engram {
namespace {

class HostSideStream final : public SideStream {
 public:
  void start(Work work, Queue queue) override {
    if (queue.threads == 1) return SideStream::start(work, queue);
    work_ = work;
    queue_ = queue;
    background_.start(run, this);
    started_ = true;
  }

  void join(Queue /*queue*/) override {
    if (std::exchange(started_, false) && !background_.join()) {
      bad_value("pending: its prefetch ran in the process that this one was forked from");
    }
  }

 private:
  static void run(void* context) {
    const auto& lane = *static_cast<HostSideStream*>(context);
    lane.work_.run(lane.work_.context, lane.queue_);
  }

  Work work_{};
  Queue queue_;
  bool started_ = false;
  Background background_;  // last: its task uses the above
};

}  // namespace

std::unique_ptr<SideStream> HostBackend::new_side_stream() {
  return std::make_unique<HostSideStream>();
}

}  // namespace engram
