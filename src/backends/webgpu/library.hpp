// wgpu-native, loaded at run time so that the library needs neither it nor a driver to load.
#pragma once

#include <wgpu.h>

#include <memory>
#include <string>
#include <string_view>

// wgpu-native aborts in the parts of webgpu.h that it has not implemented, so check any addition.
// clang-format off
#define ENGRAM_WGPU_FUNCTIONS(X)                                                                   \
  X(AdapterGetInfo) X(AdapterGetLimits) X(AdapterInfoFreeMembers) X(AdapterRelease)                \
  X(AdapterRequestDevice) X(BindGroupLayoutRelease) X(BindGroupRelease)                            \
  X(BufferGetConstMappedRange) X(BufferGetSize) X(BufferMapAsync)                \
  X(BufferRelease) X(BufferUnmap) X(CommandBufferRelease) X(CommandEncoderBeginComputePass)        \
  X(CommandEncoderClearBuffer) X(CommandEncoderCopyBufferToBuffer) X(CommandEncoderFinish)         \
  X(CommandEncoderRelease) X(ComputePassEncoderDispatchWorkgroups) X(ComputePassEncoderEnd)        \
  X(ComputePassEncoderRelease) X(ComputePassEncoderSetBindGroup) X(ComputePassEncoderSetPipeline)  \
  X(ComputePipelineRelease) X(CreateInstance) X(DeviceAddRef) X(DeviceCreateBindGroup)             \
  X(DeviceCreateBindGroupLayout) X(DeviceCreateBuffer) X(DeviceCreateCommandEncoder)               \
  X(DeviceCreateComputePipeline) X(DeviceCreatePipelineLayout) X(DeviceCreateShaderModuleTrusted)  \
  X(DeviceGetLimits) X(DeviceGetQueue) X(DevicePoll) X(DevicePopErrorScope)                        \
  X(DevicePushErrorScope) X(DeviceRelease) X(InstanceRelease) X(InstanceRequestAdapter)            \
  X(PipelineLayoutRelease) X(QueueRelease) X(QueueSubmit) X(QueueWriteBuffer)                      \
  X(ShaderModuleRelease)
// clang-format on

namespace engram::webgpu {

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is the name that is declared
#define ENGRAM_DECLARE(name) decltype(&wgpu##name) name = nullptr;
  ENGRAM_WGPU_FUNCTIONS(ENGRAM_DECLARE)
#undef ENGRAM_DECLARE
};

/// Loads it on first use, or throws an error that says what to install.
const Library& wgpu();

/// A reference to a WebGPU object, with the function that releases it.
template <class Object>
using Handle = std::unique_ptr<std::remove_pointer_t<Object>, void (*)(Object)>;

inline WGPUStringView view_of(std::string_view text) { return {text.data(), text.size()}; }

/// On one line.
std::string text_of(WGPUStringView view);

}  // namespace engram::webgpu
