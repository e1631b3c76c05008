// One GPU: its memory, and the scope in which every CUDA call is made.
#pragma once

#include <cuda.h>

#include "backends/cuda/common/stream.hpp"
#include "backends/interface/backend.hpp"
#include "base/function_ref.hpp"

namespace engram::cuda {

class Device final : public Backend {
 public:
  /// Makes the device current, and afterwards whatever the thread had before, even nothing.
  class Scope {
   public:
    /// Throws in a forked child.
    explicit Scope(const Device& device, Queue queue = {});
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    const Stream& stream() const { return stream_; }

   private:
    Stream stream_;
    CUcontext before_ = nullptr;
    bool switched_ = false;
  };

  /// Allows calls such as cudaMalloc while some stream is being captured. They are not recorded.
  class OutsideCapture {
   public:
    OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
    ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
    OutsideCapture(const OutsideCapture&) = delete;
    OutsideCapture& operator=(const OutsideCapture&) = delete;

   private:
    cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  };

  explicit Device(int index);

  /// Of the GPU, as 80, 90 or 120.
  int compute_capability() const { return compute_capability_; }

  /// What the loaded kernels were compiled for. It is lower than the compute capability if the GPU
  /// runs an older one's machine code, or has compiled an older one's PTX.
  int architecture() const { return architecture_; }

  /// Whether both the GPU and the kernels built for it have FP8 arithmetic.
  bool multiplies_fp8() const { return architecture_ >= 89; }

  /// Owns a CUDA handle. In a forked child, or once the driver has shut down, it is just forgotten.
  template <class Handle, class Release>
  std::shared_ptr<Handle> own(Handle* handle, Release release) const {
    return {handle, [this, release](Handle* owned) {
              release_quietly([&] { static_cast<void>(release(owned)); });
            }};
  }

  /// A copy of host data in the device's memory, complete on return.
  template <class T>
  Buffer constant(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    Buffer buffer = allocate(values.size() * sizeof(T));
    upload(address_of(buffer), values.data(), values.size() * sizeof(T), {});
    wait({});
    return buffer;
  }

  std::string name() const override;
  Place place() const override { return {ENGRAM_MEMORY_CUDA, index_}; }
  std::unique_ptr<DeviceLayer> new_layer(const MixerSetup& setup) override;
  std::unique_ptr<Operators> new_operators() override;
  std::unique_ptr<SideStream> new_side_stream() override;
  bool is_capturing(Queue queue) override;
  void keep_with_capture(const std::shared_ptr<void>& object, Queue queue) override;

  Buffer allocate(int64_t bytes) override;
  int64_t free_bytes() override;
  Buffer allocate_pinned(int64_t bytes) override;
  Buffer map_host(void* host, int64_t bytes) override;
  void zero(Address to, int64_t bytes, Queue queue) override;
  void copy(const Tensor& to, const Tensor& from, Queue queue) override;
  void upload(Address to, const void* from, int64_t bytes, Queue queue) override;
  void download(void* to, Address from, int64_t bytes, Queue queue) override;
  void upload_pinned(Address to, const void* from, int64_t bytes, Queue queue) override;
  void download_pinned(void* to, Address from, int64_t bytes, Queue queue) override;
  void run_on_host(void (*task)(void*), void* context, Queue queue) override;
  void wait(Queue queue) override;
  void copy_rows(const RowView& view, IntArray ids, int64_t count, Address to,
                 Queue queue) override;

 private:
  void release_quietly(FunctionRef<void()> release) const noexcept;
  void expect_no_capture(Queue queue);
  void transfer(void* to, const void* from, int64_t bytes, Queue queue) const;

  int index_;
  CUcontext context_ = nullptr;  // the primary one, which PyTorch uses too
  int compute_capability_ = 0;
  int architecture_ = 0;
  Stream stream_;  // without a handle
};

/// The library does not link the driver, so that it loads without one.
void* find_in_driver(const char* name);
#define ENGRAM_DRIVER(function) reinterpret_cast<decltype(&(function))>(find_in_driver(#function))

/// Drops what graphs that no longer exist were keeping alive.
void release_ended_graphs();

}  // namespace engram::cuda
