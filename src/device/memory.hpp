// A device's memory, and the copies to and from it.
#pragma once

#include <functional>
#include <limits>
#include <optional>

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

  /// Uninitialised. Allocating and freeing are allowed during a capture. Freeing does not wait: the
  /// owner first waits for the work that uses the memory.
  virtual Buffer allocate(int64_t bytes) = 0;

  /// Complete on return, so that the first use may come on any stream.
  virtual Buffer allocate_zeros(int64_t bytes) = 0;

  /// Whether allocate() draws on the host's memory, as on a CPU or an integrated GPU.
  virtual bool shares_host_memory() const = 0;

  /// Of a GPU's own memory; nothing if the device does not tell.
  virtual std::optional<int64_t> free_bytes() { return {}; }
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
  virtual void run_on_host(const std::function<void()>& task, Queue /*queue*/) { task(); }

  virtual void wait(Queue queue) = 0;
};

}  // namespace engram
