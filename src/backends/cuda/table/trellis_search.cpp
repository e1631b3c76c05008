// The host's side of the trellis search. All workers launch into one stream, so that their kernels
// follow each other without a gap and share one scratch. The kernels use the workers' pinned memory
// in place: a value takes far longer to search than to cross the bus.
#include <algorithm>
#include <array>

#include "backends/cuda/cuda.hpp"
#include "backends/cuda/device.hpp"
#include "backends/cuda/table/trellis_sweeps.hpp"

namespace engram::cuda {
namespace {

class RingSearch final : public trellis::Search {
 public:
  RingSearch(Device& device, int bits, int width)
      : device_(device), bits_(bits), ring_(bits, width), stream_(device.new_stream()) {
    const int64_t most =
        sweep_shape(bits).blocks_each * Device::Scope(device).stream().multiprocessors;
    blocks_ = clamp(device.free_bytes().value_or(0) / 4 / sweep_bytes(bits, ring_), 1, most);
    costs_ = device.allocate(blocks_ * sweep_bytes(bits, ring_));
  }

  int64_t batch_rows() const override { return blocks_ * sweep_shape(bits_).rows; }

  void run(const float* values, int64_t rows, uint8_t* codes, int worker) override {
    const int64_t count = rows * ring_.width();
    Pinned& pinned = pinned_[worker];
    if (pinned.count < count)
      pinned = {device_.allocate_pinned(count * (sizeof(float) + 1)), count};
    auto* given = static_cast<float*>(pinned.memory.get());
    auto* found = reinterpret_cast<uint8_t*>(given + count);
    std::copy_n(values, count, given);

    const Device::Scope scope(device_, {stream_.get()});
    const Device::OutsideCapture outside;
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming),
          "creating an event");
    const auto done = device_.own(event, cudaEventDestroy);
    Stream stream = scope.stream();
    stream.overlaps = false;  // an early start would only take the room of the running kernel
    const auto blocks = std::min(blocks_, ceil_div(rows, sweep_shape(bits_).rows));
    sweep_rings({bits_, ring_, rows, given, found, costs_.get()}, static_cast<int>(blocks), stream);
    check(cudaEventRecord(event, stream.handle), "recording an event");
    check(cudaEventSynchronize(event), "searching for trellis codes");
    std::copy_n(found, count, codes);
  }

 private:
  struct Pinned {
    Buffer memory;
    int64_t count = 0;  // values, and as many codes after them
  };

  Device& device_;
  int bits_;
  trellis::Ring ring_;
  std::shared_ptr<CUstream_st> stream_;
  int64_t blocks_ = 0;
  Buffer costs_;
  std::array<Pinned, kMostWorkers> pinned_;
};

}  // namespace
}  // namespace engram::cuda

namespace engram {

std::unique_ptr<trellis::Search> new_cuda_trellis_search(Backend& backend, int bits, int width) {
  return std::make_unique<cuda::RingSearch>(dynamic_cast<cuda::Device&>(backend), bits, width);
}

}  // namespace engram
