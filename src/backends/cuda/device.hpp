// One GPU: its memory, and the scope in which every CUDA call is made.
#pragma once

#include <cuda.h>

#include <vector>

#include "backends/cuda/common/stream.hpp"
#include "base/function_ref.hpp"
#include "device/backend.hpp"
#include "table/relay.hpp"

namespace engram::cuda {

class Uploader;

class Device final : public Backend, public RelayKernels {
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

  /// For a destructor: calls CUDA with this device current, and without disturbing any capture. In
  /// a forked child it does nothing.
  void quietly(FunctionRef<void()> calls) const noexcept;

  /// One that does not wait for the default stream.
  std::shared_ptr<CUstream_st> new_stream() const;

  /// Owns a CUDA handle. In a forked child, or once the driver has shut down, it is just forgotten.
  template <class Handle, class Release>
  std::shared_ptr<Handle> own(Handle* handle, Release release) const {
    return {handle, [this, release](Handle* owned) {
              quietly([&] { static_cast<void>(release(owned)); });
            }};
  }

  /// A copy of host data in the device's memory, complete on return.
  template <class T>
  Buffer constant(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    Buffer buffer = allocate(values.size() * sizeof(T));
    transfer(buffer.get(), values.data(), values.size() * sizeof(T), {setup_stream_.get()});
    wait({setup_stream_.get()});
    return buffer;
  }

  /// Likewise of what kernels make, from other constants.
  Buffer constant(int64_t bytes, FunctionRef<void(void*, const Stream&)> launches);

  std::string name() const override;
  Place place() const override { return {ENGRAM_MEMORY_CUDA, index_}; }
  std::unique_ptr<HashKernels> new_hash_kernels(const HashConstants& hash) override;
  std::unique_ptr<MixerKernels> new_mixer_kernels(const MixerSetup& setup) override;
  const TableKernels& table_kernels() override { return *table_kernels_; }
  const OperatorKernels& operator_kernels() override { return *operator_kernels_; }
  std::shared_ptr<Fence> new_fence() override;
  std::unique_ptr<FaultFlag> new_fault_flag() override;
  std::unique_ptr<SideStream> new_side_stream() override;
  bool is_capturing(Queue queue) override;
  void keep_with_capture(const std::shared_ptr<const void>& object, Queue queue) override;

  Buffer allocate(int64_t bytes) override;
  Buffer allocate_zeros(int64_t bytes) override;
  bool shares_host_memory() const override { return is_integrated_; }
  std::optional<int64_t> free_bytes() override;
  Buffer allocate_pinned(int64_t bytes) override;
  Buffer map_host(void* host, int64_t bytes) override;
  void zero(Address to, int64_t bytes, Queue queue) override;
  void copy(const Tensor& to, const Tensor& from, Queue queue) override;
  void upload(Address to, const void* from, int64_t bytes, Queue queue) override;
  void download(void* to, Address from, int64_t bytes, Queue queue) override;
  void upload_pinned(Address to, const void* from, int64_t bytes, Queue queue) override;
  void download_pinned(void* to, Address from, int64_t bytes, Queue queue) override;
  void run_on_host(const std::function<void()>& task, Queue queue) override;
  void wait(Queue queue) override;
  void relay(const RelayRequest& request, Queue queue) override;

  void expect_no_capture(Queue queue);

 private:
  void transfer(void* to, const void* from, int64_t bytes, Queue queue) const;

  int index_;
  CUcontext context_ = nullptr;  // the primary one, which PyTorch uses too
  int compute_capability_ = 0;
  int architecture_ = 0;
  Stream stream_;  // without a handle
  bool is_integrated_ = false;
  std::shared_ptr<CUstream_st> setup_stream_;  // for constants, which may be made during a capture
  std::shared_ptr<Uploader> uploader_;
  std::shared_ptr<const TableKernels> table_kernels_;
  std::shared_ptr<const OperatorKernels> operator_kernels_;
};

/// The library does not link the driver, so that it loads without one.
void* find_in_driver(const char* name, unsigned version = 12000);
#define ENGRAM_DRIVER(function) reinterpret_cast<decltype(&(function))>(find_in_driver(#function))

/// The runtime numbers its errors as the driver does.
inline void check_driver(CUresult result, const char* doing) {
  check(static_cast<cudaError_t>(result), doing);
}

std::shared_ptr<const TableKernels> new_table_kernels(Device& device);
std::shared_ptr<const OperatorKernels> new_operator_kernels(Device& device);

/// Drops what graphs that no longer exist were keeping alive.
void release_ended_graphs();

}  // namespace engram::cuda
