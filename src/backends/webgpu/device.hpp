// One WGPUDevice, with all that is made once for it.
#pragma once

#include <array>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "backends/webgpu/library.hpp"
#include "backends/webgpu/params_store.hpp"
#include "backends/webgpu/shader.hpp"
#include "base/fork.hpp"
#include "device/memory.hpp"

namespace engram::webgpu {

/// No device asks for more than this of a binding's offset.
constexpr int64_t kBindingAlignment = 256;

struct Pipeline {
  Shader shader;
  Handle<WGPUComputePipeline> handle;
};

struct Binding {
  WGPUBuffer buffer = nullptr;
  uint64_t offset = 0;
  uint64_t bytes = 0;

  auto operator<=>(const Binding&) const = default;
};

/// A kernel's arrays, and then its params.
using Bindings = std::array<Binding, kMaxArrays + 1>;

class Device {
 public:
  /// Exclusive use of the device, in which WebGPU's errors are caught. Scopes may nest.
  class Scope {
   public:
    explicit Scope(Device& device);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    /// Throws the first error since the scope began. Later ones are not caught.
    void check();

   private:
    Device& device_;
    std::unique_lock<std::recursive_mutex> lock_;
    bool catching_ = true;
  };

  /// `discrete` if it is known to have memory of its own.
  Device(WGPUDevice handle, int32_t index, bool discrete);

  WGPUDevice handle() const { return handle_.get(); }
  WGPUQueue queue() const { return queue_.get(); }
  Place place() const { return {ENGRAM_MEMORY_WEBGPU, index_}; }
  bool is_discrete() const { return discrete_; }
  int64_t max_groups() const { return limits_.maxComputeWorkgroupsPerDimension; }

  /// The most bytes that a kernel can see of one array, wherever those start.
  int64_t window_bytes() const { return window_bytes_; }

  /// How many items of that size a window holds. Throws if that is fewer than `least`.
  int64_t fit(std::string_view what, int64_t item_bytes, int64_t least = 1) const;

  Buffer allocate(int64_t bytes, WGPUBufferUsage usage = WGPUBufferUsage_Storage |
                                                         WGPUBufferUsage_CopySrc |
                                                         WGPUBufferUsage_CopyDst);

  // The rest needs a scope.

  bool owns(WGPUBuffer buffer) const { return buffers_.contains(buffer); }

  /// wgpu-native aborts on work that uses a mapped buffer, and cannot be asked for its state.
  bool is_mapped(WGPUBuffer buffer);

  /// Compiled on first use.
  const Pipeline& pipeline(std::string_view kernel, std::span<const Choice> choices);

  /// To be used at once. An array without a buffer gets a stand-in.
  Handle<WGPUBindGroup> bind_group(const Bindings& bindings);

  ParamsStore& params() { return params_; }

 private:
  void make_layouts();
  Handle<WGPUBindGroup> make_bind_group(const Bindings& bindings) const;
  void release(WGPUBuffer buffer);
  void release_freed();

  const uint32_t generation_ = fork_generation();
  const int32_t index_;
  const bool discrete_;
  Handle<WGPUDevice> handle_;
  Handle<WGPUQueue> queue_;
  WGPULimits limits_{};
  int64_t window_bytes_ = 0;

  std::vector<WGPUBuffer> freed_;  // under brief_lock()

  std::recursive_mutex mutex_;  // for all that follows
  std::unordered_set<WGPUBuffer> buffers_;
  std::unordered_set<WGPUBuffer> seen_unmapped_;  // of callers, and never dereferenced
  std::unordered_map<std::string, Pipeline> pipelines_;
  std::map<Bindings, Handle<WGPUBindGroup>> bind_groups_;
  Handle<WGPUBindGroupLayout> group_layout_{nullptr, nullptr};
  Handle<WGPUPipelineLayout> pipeline_layout_{nullptr, nullptr};
  ParamsStore params_{*this};  // after what release() uses
  Buffer stand_in_;
};

/// Device 0 is opened on first use.
Device& device_at(int32_t index);

/// Throws if this process was forked since `generation`: a driver's threads do not come along.
void expect_same_process(uint32_t generation);

inline WGPUBuffer buffer_of(Address address) { return static_cast<WGPUBuffer>(address.base); }

}  // namespace engram::webgpu
