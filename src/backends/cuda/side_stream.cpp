// Orders a workspace's uses with events, and runs its prefetch on a stream of its own.
#include "backends/cuda/device.hpp"

namespace engram::cuda {
namespace {

class CudaSideStream final : public SideStream {
 public:
  explicit CudaSideStream(Device& device) : device_(device) {}

  void begin(Queue queue) override {
    const Device::Scope scope(device_, queue);
    if (!used_) used_ = new_event();
    follow(scope.stream().handle, used_);  // an event that was never recorded holds nothing back
  }

  // The event is recorded now, since the stream may be gone by the next begin().
  void end(Queue queue) noexcept override {
    try {
      const Device::Scope scope(device_, queue);
      record(used_, scope.stream().handle);
    } catch (const std::exception&) {
      // The stream or the device is broken, and the next call reports that.
    }
  }

  void start(Work work, Queue queue) override {
    const Device::Scope scope(device_, queue);
    if (!side_) open_side();
    record(started_, scope.stream().handle);
    follow(side_.get(), started_);
    try {
      work.run(work.context, {side_.get(), queue.threads});
    } catch (...) {
      // What it did queue still uses the workspace.
      record(finished_, side_.get());
      join(queue);
      throw;
    }
    record(finished_, side_.get());
  }

  void join(Queue queue) override {
    const Device::Scope scope(device_, queue);
    if (finished_) follow(scope.stream().handle, finished_);
  }

 private:
  using Event = std::shared_ptr<CUevent_st>;

  static void record(const Event& event, cudaStream_t stream) {
    check(cudaEventRecord(event.get(), stream), "recording an event");
  }

  static void follow(cudaStream_t stream, const Event& event) {
    check(cudaStreamWaitEvent(stream, event.get()), "ordering two streams");
  }

  Event new_event() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    return device_.own(event, cudaEventDestroy);
  }

  void open_side() {
    const Device::OutsideCapture outside;
    started_ = new_event();
    finished_ = new_event();
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    side_ = device_.own(stream, cudaStreamDestroy);
  }

  Device& device_;
  Event used_;
  Event started_;
  Event finished_;
  std::shared_ptr<CUstream_st> side_;
};

}  // namespace

std::unique_ptr<SideStream> Device::new_side_stream() {
  return std::make_unique<CudaSideStream>(*this);
}

}  // namespace engram::cuda
