#include "backends/cuda/upload.hpp"

namespace engram::cuda {

Uploader::Bounce Uploader::take(Ring& ring) {
  std::unique_lock lock(mutex_);
  if (ring.idle.empty() || (ring.count < ring.most && !ring.idle.front().copied.has_passed())) {
    lock.unlock();
    const Buffer block = device_.allocate_pinned(ring.bytes * ring.allocated_together);
    std::vector<Bounce> made;
    made.reserve(ring.allocated_together);
    for (int i = 0; i < ring.allocated_together; ++i) {
      made.push_back({(address_of(block) + i * ring.bytes).as<uint8_t>(), block, Event(device_)});
    }
    lock.lock();
    for (Bounce& bounce : made) ring.idle.push_front(std::move(bounce));
    ring.count += ring.allocated_together;
  }
  Bounce bounce = std::move(ring.idle.front());
  ring.idle.pop_front();
  lock.unlock();
  bounce.copied.wait();
  return bounce;
}

void Uploader::upload(uint8_t* to, const uint8_t* from, int64_t bytes, cudaStream_t stream) {
  Ring& ring = bytes <= 4 * small_.bytes ? small_ : large_;
  for (int64_t done = 0; done < bytes; done += ring.bytes) {
    const int64_t piece = std::min(ring.bytes, bytes - done);
    Bounce bounce = take(ring);
    memcpy(bounce.data, from + done, piece);
    check(cudaMemcpyAsync(to + done, bounce.data, piece, cudaMemcpyHostToDevice, stream),
          "copying");
    bounce.copied.record(stream);
    const std::lock_guard lock(mutex_);
    ring.idle.push_back(std::move(bounce));
  }
}

}  // namespace engram::cuda
