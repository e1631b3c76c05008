// Launches are most of what an eager decoding call costs the host. So they go straight to the
// driver, and what the runtime API would repeat for each is done once for a kernel and a context.
#include "backends/cuda/common/launch.hpp"

#include <map>
#include <mutex>
#include <tuple>

#include "backends/cuda/common/launch_attributes.hpp"
#include "backends/cuda/common/launch_graph.hpp"
#include "backends/cuda/device.hpp"

namespace engram::cuda {
namespace {

/// The driver's handles of the kernels that have been launched. Any thread may use it.
class Functions {
 public:
  /// The kernel in the current context, allowed `shared_limit` bytes of dynamic shared memory.
  CUfunction find(const void* kernel, int shared_limit) {
    // After cudaDeviceReset() a context has its old address, but a new id and none of its handles.
    unsigned long long context = 0;
    check_driver(get_context_id_(nullptr, &context), "launching a kernel");
    const Key key{kernel, context, shared_limit};
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = loaded_.find(key); found != loaded_.end()) return found->second;
    }
    // Not under the lock: loading may wait for the GPU, and that for another thread's launch.
    CUfunction function = load(kernel, shared_limit);
    const std::lock_guard lock(mutex_);
    return loaded_[key] = function;
  }

 private:
  using Key = std::tuple<const void*, unsigned long long, int>;

  CUfunction load(const void* kernel, int shared_limit) const {
    const Device::OutsideCapture outside;
    CUfunction function = nullptr;
    check(cudaGetFuncBySymbol(&function, kernel), "loading a kernel");
    if (shared_limit > 0) {
      check_driver(
          set_attribute_(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_limit),
          "giving a kernel its shared memory");
    }
    return function;
  }

  decltype(&cuCtxGetId) get_context_id_ = ENGRAM_DRIVER(cuCtxGetId);
  decltype(&cuFuncSetAttribute) set_attribute_ = ENGRAM_DRIVER(cuFuncSetAttribute);
  std::mutex mutex_;
  std::map<Key, CUfunction> loaded_;
};

}  // namespace

void launch_kernel(const void* kernel, const Grid& grid, const Stream& stream,
                   std::span<const std::byte> args) {
  static const auto launch = ENGRAM_DRIVER(cuLaunchKernelEx);
  static Functions& functions = *new Functions;  // a thread may still launch during exit()

  // The limit is the device's and not this launch's, so that it never has to be set again.
  CUfunction function = functions.find(kernel, grid.shared_bytes > 0 ? stream.shared_bytes : 0);
  if (stream.noted != nullptr) return stream.noted->add(function, grid, args);

  LaunchAttributes attributes(grid, stream.overlaps);
  if (stream.overlaps) {
    attributes.add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig config{.gridDimX = grid.blocks.x,
                              .gridDimY = grid.blocks.y,
                              .gridDimZ = grid.blocks.z,
                              .blockDimX = grid.threads.x,
                              .blockDimY = grid.threads.y,
                              .blockDimZ = grid.threads.z,
                              .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
                              .hStream = stream.handle,
                              .attrs = attributes.list.data(),
                              .numAttrs = attributes.count};
  void* parameters[] = {const_cast<std::byte*>(args.data())};
  check_driver(launch(&config, function, parameters, nullptr), "launching a kernel");
}

}  // namespace engram::cuda
