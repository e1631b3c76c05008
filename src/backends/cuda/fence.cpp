#include "backends/cuda/events.hpp"

namespace engram::cuda {
namespace {

/// Unlike a handle, it is never used again for a later stream.
unsigned long long id_of(cudaStream_t stream) {
  unsigned long long id = 0;
  check(cudaStreamGetId(stream, &id), "examining a stream");
  return id;
}

class CudaFence final : public Fence {
 public:
  explicit CudaFence(Device& device) : device_(device), event_(device) {}

  void order(Queue queue) override {
    const Device::Scope scope(device_, queue);
    cudaStream_t stream = scope.stream().handle;
    if (recorded_on_ && *recorded_on_ != id_of(stream)) event_.order(stream);
  }

  // The event is recorded now, since the stream may be gone by the next order().
  void record(Queue queue) noexcept override {
    try {
      const Device::Scope scope(device_, queue);
      event_.record(scope.stream().handle);
      recorded_on_ = id_of(scope.stream().handle);
    } catch (const std::exception&) {
      // The stream or the device is broken, and the next call reports that.
    }
  }

  void wait() const noexcept override { event_.wait(); }

 private:
  Device& device_;
  Event event_;
  std::optional<unsigned long long> recorded_on_;
};

}  // namespace

std::shared_ptr<Fence> Device::new_fence() { return std::make_shared<CudaFence>(*this); }

}  // namespace engram::cuda
