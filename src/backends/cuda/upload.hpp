#pragma once

#include <deque>
#include <mutex>

#include "backends/cuda/events.hpp"

namespace engram::cuda {

/// Takes host bytes that the caller may change at once to the device, without waiting for the
/// stream. CUDA does not say when an asynchronous copy reads pageable memory, so the bytes go
/// through pinned buffers, each of which is used again once its copy is done. Any thread may use
/// it.
class Uploader {
 public:
  explicit Uploader(Device& device) : device_(device) {}

  /// With the device current.
  void upload(uint8_t* to, const uint8_t* from, int64_t bytes, cudaStream_t stream);

 private:
  struct Bounce {
    uint8_t* data;
    Buffer owner;
    Event copied;
  };

  /// Buffers of one size. When all are in flight, an upload waits for the oldest.
  struct Ring {
    int64_t bytes;
    int allocated_together;
    int most;
    int count = 0;
    std::deque<Bounce> idle{};  // the oldest first
  };

  Bounce take(Ring& ring);

  Device& device_;
  std::mutex mutex_;
  Ring small_{16 << 10, 32, 1024};
  Ring large_{2 << 20, 1, 32};
};

}  // namespace engram::cuda
