// A device's memory, as the runtime and the tables see it.
#pragma once

#include <limits>
#include <memory>

#include "base/buffer.hpp"
#include "base/tensor.hpp"

namespace engram {

/// Where work runs. On a GPU, what is given to one queue runs in order, after the call returns.
struct Queue {
  engram_stream stream = nullptr;
  int threads = 1;  // CPU threads that the work may use, the caller's included
};

/// Every method may be called from any thread, and takes a size of 0.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual Place place() const = 0;

  /// Uninitialised, and allowed during a capture. Freeing it waits for work that uses it.
  virtual Buffer allocate(int64_t bytes) = 0;
  virtual int64_t free_bytes() = 0;
  virtual int64_t max_buffer_bytes() const { return std::numeric_limits<int64_t>::max(); }

  /// Host memory for the *_pinned copies.
  virtual Buffer allocate_pinned(int64_t bytes) { return allocate_host(bytes); }

  /// Lets kernels read exactly this host memory, at the result's address, while the result lives.
  /// Null if the device cannot read host memory.
  virtual Buffer map_host(void* host, int64_t bytes) = 0;

  virtual void zero(Address to, int64_t bytes, Queue queue) = 0;

  /// Between two tensors of one shape and type in this memory, with any strides.
  virtual void copy(const Tensor& to, const Tensor& from, Queue queue) = 0;

  /// `from` may be changed as soon as this returns. An error during a capture.
  virtual void upload(Address to, const void* from, int64_t bytes, Queue queue) = 0;

  /// Waits for the bytes. An error during a capture.
  virtual void download(void* to, Address from, int64_t bytes, Queue queue) = 0;

  // These three happen in the queue's order, and again in each replay of a capture. A device
  // without such a queue waits, and does them at once. `task` neither throws nor uses the device.
  virtual void upload_pinned(Address to, const void* from, int64_t bytes, Queue queue) {
    upload(to, from, bytes, queue);
  }
  virtual void download_pinned(void* to, Address from, int64_t bytes, Queue queue) {
    download(to, from, bytes, queue);
  }
  virtual void run_on_host(void (*task)(void*), void* context, Queue /*queue*/) { task(context); }

  virtual void wait(Queue queue) = 0;
};

/// Scratch that grows to the largest size asked for. Growing loses the contents.
class Scratch {
 public:
  Address reserve(Memory& memory, int64_t bytes) {
    return grow(bytes, [&](int64_t size) { return memory.allocate(size); });
  }
  Address reserve_pinned(Memory& memory, int64_t bytes) {
    return grow(bytes, [&](int64_t size) { return memory.allocate_pinned(size); });
  }
  Address reserve_host(int64_t bytes) { return grow(bytes, allocate_host); }

  Address address() const { return address_of(buffer_); }

 private:
  template <class Allocate>
  Address grow(int64_t bytes, const Allocate& allocate) {
    if (bytes > capacity_) {
      // A quarter more than before, so that slowly rising sizes seldom reallocate.
      const int64_t size = round_up(std::max(bytes, capacity_ + capacity_ / 4), 256);
      *this = {};  // first, so that the old and the new are never held together
      buffer_ = allocate(size);
      capacity_ = size;
    }
    return address();
  }

  Buffer buffer_;
  int64_t capacity_ = 0;
};

}  // namespace engram
