#include "backends/cuda/device.hpp"

#include <atomic>
#include <numeric>

#include "backends/cuda/cuda.hpp"
#include "backends/cuda/nvml.hpp"
#include "backends/cuda/upload.hpp"
#include "base/error.hpp"
#include "base/fork.hpp"

namespace engram {
namespace cuda {
namespace {

constexpr int kOldestMajor = 8;
constexpr const char* kAfterFork =
    "CUDA cannot be used in a process forked from one that had started it; start workers with "
    "'spawn', or fork before the first use of a GPU";

/// The runtime API cannot leave a thread without a device: going back to number 0 would create a
/// context there, and take memory on a GPU that the caller never named.
struct Driver {
  decltype(&cuCtxGetCurrent) get_context = ENGRAM_DRIVER(cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set_context = ENGRAM_DRIVER(cuCtxSetCurrent);
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

std::atomic<bool> has_started = false;

/// The first call is what starts CUDA, as far as this library knows.
bool is_forked_child() {
  if (!has_started) has_started = true;
  static const uint32_t started_in = fork_generation();
  return started_in != fork_generation();
}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "describing a GPU");
  return value;
}

/// Sets `why_none` if the driver cannot be asked.
int count_devices(std::string& why_none) {
  int count = 0;
  const cudaError_t status =
      is_forked_child() ? cudaErrorInitializationError : cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  if (status == cudaErrorInitializationError) {
    why_none = kAfterFork;
  } else if (status == cudaErrorInsufficientDriver) {
    why_none = fmt::format("no NVIDIA driver for CUDA {} is installed", CUDART_VERSION / 1000);
  } else {
    why_none = cudaGetErrorString(status);
  }
  return 0;
}

void expect_usable(int index) {
  std::string why;
  const int count = count_devices(why);
  if (index >= count) {
    if (why.empty()) why = fmt::format("the GPUs are numbered from 0 to {}", count - 1);
    fail(ENGRAM_ERROR_DEVICE, "device: 'cuda:{}' is missing: {}", index, why);
  }
  if (const int major = attribute(cudaDevAttrComputeCapabilityMajor, index); major < kOldestMajor) {
    fail(ENGRAM_ERROR_DEVICE, "device: 'cuda:{}' has compute capability {}.{}, but needs {}.0",
         index, major, attribute(cudaDevAttrComputeCapabilityMinor, index), kOldestMajor);
  }
}

}  // namespace

void* find_in_driver(const char* name, unsigned version) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault),
        "opening the driver");
  return function;
}

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  fail(status == cudaErrorMemoryAllocation ? ENGRAM_ERROR_MEMORY : ENGRAM_ERROR_DEVICE,
       "CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

Device::Scope::Scope(const Device& device, Queue queue) : stream_(device.stream_) {
  if (is_forked_child()) fail(ENGRAM_ERROR_DEVICE, "device: '{}': {}", device.name(), kAfterFork);
  stream_.handle = static_cast<cudaStream_t>(queue.stream);
  driver().get_context(&before_);
  switched_ = before_ != device.context_;
  if (switched_) driver().set_context(device.context_);
}

Device::Scope::~Scope() {
  if (switched_) driver().set_context(before_);
}

Buffer Device::constant(int64_t bytes, FunctionRef<void(void*, const Stream&)> launches) {
  const Queue setup{setup_stream_.get()};
  const Scope scope(*this, setup);
  const OutsideCapture outside;
  Buffer buffer = allocate(bytes);
  launches(buffer.get(), scope.stream());
  wait(setup);
  return buffer;
}

Device::Device(int index) : index_(index) {
  expect_usable(index);
  const OutsideCapture outside;
  CUcontext before = nullptr;
  driver().get_context(&before);
  check(cudaSetDevice(index), "starting a GPU");
  driver().get_context(&context_);
  driver().set_context(before);

  const Scope scope(*this);
  compute_capability_ = 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                        attribute(cudaDevAttrComputeCapabilityMinor, index);
  architecture_ = kernel_architecture();
  constexpr int kStaticSharedBytes = 4096;  // more than any kernel that also has dynamic ones
  stream_.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index);
  stream_.shared_bytes =
      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index) - kStaticSharedBytes;
  // Code that was built for Ampere does not wait for the kernel before it, on any GPU.
  stream_.overlaps = architecture_ >= 90;
  is_integrated_ = attribute(cudaDevAttrIntegrated, index) != 0;
  setup_stream_ = new_stream();
  uploader_ = std::make_shared<Uploader>(*this);
  table_kernels_ = new_table_kernels(*this);
  operator_kernels_ = new_operator_kernels(*this);
}

std::string Device::name() const { return place().text(); }

void Device::quietly(FunctionRef<void()> calls) const noexcept {
  if (is_forked_child()) return;
  const Scope scope(*this);
  const OutsideCapture outside;
  calls();
}

std::shared_ptr<CUstream_st> Device::new_stream() const {
  const Scope scope(*this);
  const OutsideCapture outside;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return own(stream, cudaStreamDestroy);
}

}  // namespace cuda

std::vector<int> usable_cuda_devices() {
  std::string ignored;
  std::vector<int> usable;
  if (const auto count = cuda::has_started
                             ? std::nullopt
                             : cuda::count_without_starting_cuda(cuda::kOldestMajor)) {
    usable.resize(*count);
    std::iota(usable.begin(), usable.end(), 0);
    return usable;
  }
  for (int index = 0, count = cuda::count_devices(ignored); index < count; ++index) {
    if (cuda::attribute(cudaDevAttrComputeCapabilityMajor, index) >= cuda::kOldestMajor) {
      usable.push_back(index);
    }
  }
  return usable;
}

std::shared_ptr<Backend> make_cuda_backend(int index) {
  return std::make_shared<cuda::Device>(index);
}

}  // namespace engram
