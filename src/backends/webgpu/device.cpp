#include "backends/webgpu/device.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace engram::webgpu {
namespace {

constexpr size_t kMaxRemembered = 4096;  // bind groups, and callers' buffers

struct Caught {
  WGPUErrorType type = WGPUErrorType_NoError;
  std::string message;
};

/// wgpu-native answers before the call returns.
Caught pop_error(WGPUDevice device) {
  Caught caught;
  const auto keep = [](WGPUPopErrorScopeStatus /*status*/, WGPUErrorType type,
                       WGPUStringView message, void* to, void* /*unused*/) {
    *static_cast<Caught*>(to) = {type, text_of(message)};
  };
  wgpu().DevicePopErrorScope(
      device, {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = keep, .userdata1 = &caught});
  return caught;
}

void expect_limit(const char* name, int64_t found, int64_t needed) {
  if (found >= needed) return;
  fail(ENGRAM_ERROR_DEVICE, "device: its {} is {}, but must be at least {}", name, found, needed);
}

}  // namespace

void expect_same_process(uint32_t generation) {
  if (generation == fork_generation()) return;
  fail(ENGRAM_ERROR_DEVICE,
       "device: WebGPU was started before this process was forked, and cannot be used in the "
       "child; spawn the process instead");
}

Device::Scope::Scope(Device& device) : device_(device) {
  expect_same_process(device.generation_);  // first: a child may find the mutex held for ever
  lock_ = std::unique_lock(device.mutex_);
  device.release_freed();
  wgpu().DevicePushErrorScope(device.handle(), WGPUErrorFilter_OutOfMemory);
  wgpu().DevicePushErrorScope(device.handle(), WGPUErrorFilter_Validation);
}

Device::Scope::~Scope() {
  if (!catching_) return;
  pop_error(device_.handle());
  pop_error(device_.handle());
}

void Device::Scope::check() {
  catching_ = false;
  const Caught invalid = pop_error(device_.handle());
  const Caught exhausted = pop_error(device_.handle());
  // wgpu-native files a buffer that the driver had no memory for under validation errors.
  if (exhausted.type != WGPUErrorType_NoError ||
      invalid.message.find("Not enough memory") != std::string::npos) {
    fail(ENGRAM_ERROR_MEMORY, "{} is out of memory: {}{}", device_.place().text(),
         exhausted.message, invalid.message);
  }
  if (invalid.type != WGPUErrorType_NoError) {
    fail(ENGRAM_ERROR_DEVICE, "{} failed: {}", device_.place().text(), invalid.message);
  }
}

Device::Device(WGPUDevice handle, int32_t index, bool discrete)
    : index_(index),
      discrete_(discrete),
      handle_((wgpu().DeviceAddRef(handle), handle), wgpu().DeviceRelease),
      queue_(wgpu().DeviceGetQueue(handle), wgpu().QueueRelease) {
  wgpu().DeviceGetLimits(handle, &limits_);
  expect_limit("maxStorageBuffersPerShaderStage", limits_.maxStorageBuffersPerShaderStage,
               kMaxArrays);
  expect_limit("maxComputeInvocationsPerWorkgroup", limits_.maxComputeInvocationsPerWorkgroup, 256);
  // Shaders count bytes in 32 bits. Scratch is a window large at most, and grows in steps.
  const auto bytes = static_cast<int64_t>(std::min(
      {limits_.maxStorageBufferBindingSize, limits_.maxBufferSize / 4 * 3, uint64_t{1} << 31}));
  expect_limit("maxStorageBufferBindingSize", bytes, 4 * kBindingAlignment);
  window_bytes_ = (bytes / kBindingAlignment - 1) * kBindingAlignment;
  make_layouts();
  stand_in_ = allocate(kMaxArrays * kBindingAlignment);
}

/// Every kernel has the same layout, so a bind group depends on its buffers alone.
void Device::make_layouts() {
  Scope scope(*this);
  std::array<WGPUBindGroupLayoutEntry, kMaxArrays + 1> entries{};
  for (uint32_t i = 0; i < entries.size(); ++i) {
    entries[i].binding = i;
    entries[i].visibility = WGPUShaderStage_Compute;
    entries[i].buffer.type = WGPUBufferBindingType_Storage;
  }
  entries.back().buffer = {.type = WGPUBufferBindingType_Uniform, .hasDynamicOffset = 1};
  const WGPUBindGroupLayoutDescriptor group{.entryCount = entries.size(),
                                            .entries = entries.data()};
  WGPUBindGroupLayout layout = wgpu().DeviceCreateBindGroupLayout(handle(), &group);
  group_layout_ = {layout, wgpu().BindGroupLayoutRelease};
  const WGPUPipelineLayoutDescriptor whole{.bindGroupLayoutCount = 1, .bindGroupLayouts = &layout};
  pipeline_layout_ = {wgpu().DeviceCreatePipelineLayout(handle(), &whole),
                      wgpu().PipelineLayoutRelease};
  scope.check();
}

int64_t Device::fit(std::string_view what, int64_t item_bytes, int64_t least) const {
  const int64_t count = window_bytes_ / std::max<int64_t>(item_bytes, 1);
  if (count < least) {
    bad_value("{}: {} bytes are more than the {} that {} can bind at once", what,
              item_bytes * least, window_bytes_, place().text());
  }
  return count;
}

Buffer Device::allocate(int64_t bytes, WGPUBufferUsage usage) {
  // Whole vectors, and never empty, so that any part of it can be bound.
  const auto size = static_cast<uint64_t>(round_up(std::max<int64_t>(bytes, 1), 16));
  if (size > limits_.maxBufferSize) {
    fail(ENGRAM_ERROR_MEMORY, "{} has buffers of at most {} bytes, but one of {} is needed",
         place().text(), limits_.maxBufferSize, bytes);
  }
  Scope scope(*this);
  const WGPUBufferDescriptor descriptor{.usage = usage, .size = size};
  WGPUBuffer made = wgpu().DeviceCreateBuffer(handle(), &descriptor);
  Buffer buffer(made, [this](WGPUBuffer freed) { release(freed); });
  buffers_.insert(made);
  scope.check();
  return buffer;
}

/// Never waits for the device's user, who may be running a callback of the caller that in turn
/// waits for this thread, as one that needs Python's lock does. The next scope then does the rest.
void Device::release(WGPUBuffer buffer) {
  if (generation_ != fork_generation()) return;
  {
    const auto lock = brief_lock();
    freed_.push_back(buffer);
  }
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) release_freed();
}

/// WebGPU keeps the memory until the work that uses it is done.
void Device::release_freed() {
  std::vector<WGPUBuffer> freed;
  {
    const auto lock = brief_lock();
    freed.swap(freed_);
  }
  for (WGPUBuffer buffer : freed) {
    buffers_.erase(buffer);
    std::erase_if(bind_groups_, [&](const auto& entry) {
      return std::ranges::find(entry.first, buffer, &Binding::buffer) != entry.first.end();
    });
    wgpu().BufferRelease(buffer);
  }
}

/// A write past the end always fails, and its message tells whether the buffer is mapped. That is
/// slow, so it is done once for a handle: a storage buffer can be mapped only as it is made.
bool Device::is_mapped(WGPUBuffer buffer) {
  if (owns(buffer) || seen_unmapped_.contains(buffer)) return false;
  const uint32_t word = 0;
  wgpu().DevicePushErrorScope(handle(), WGPUErrorFilter_Validation);
  wgpu().QueueWriteBuffer(queue(), buffer, wgpu().BufferGetSize(buffer), &word, sizeof(word));
  if (pop_error(handle()).message.find("to be unmapped") != std::string::npos) return true;
  if (seen_unmapped_.size() == kMaxRemembered) seen_unmapped_.clear();
  seen_unmapped_.insert(buffer);
  return false;
}

const Pipeline& Device::pipeline(std::string_view kernel, std::span<const Choice> choices) {
  std::string key(kernel);
  for (const Choice& choice : choices) key.append(" ").append(choice.value);
  if (const auto found = pipelines_.find(key); found != pipelines_.end()) return found->second;

  Shader shader = compose_shader(kernel, choices);
  Scope scope(*this);
  WGPUShaderSourceWGSL source{{.sType = WGPUSType_ShaderSourceWGSL}, view_of(shader.code)};
  const WGPUShaderModuleDescriptor text{&source.chain, view_of(key)};
  // The kernels rely on bounds checks. Their loops end, and a guard in each would stop unrolling.
  const Handle<WGPUShaderModule> module(
      wgpu().DeviceCreateShaderModuleTrusted(handle(), &text, WGPUShaderRuntimeChecks_BoundsChecks),
      wgpu().ShaderModuleRelease);
  const WGPUComputePipelineDescriptor descriptor{
      .label = view_of(key),
      .layout = pipeline_layout_.get(),
      .compute = {.module = module.get(), .entryPoint = view_of("main")}};
  Pipeline made{
      std::move(shader),
      {wgpu().DeviceCreateComputePipeline(handle(), &descriptor), wgpu().ComputePipelineRelease}};
  scope.check();
  return pipelines_.emplace(key, std::move(made)).first->second;
}

Handle<WGPUBindGroup> Device::make_bind_group(const Bindings& bindings) const {
  std::array<WGPUBindGroupEntry, kMaxArrays + 1> entries{};
  for (uint32_t i = 0; i < entries.size(); ++i) {
    const Binding unused{buffer_of(address_of(stand_in_)), uint64_t{i} * kBindingAlignment, 16};
    const Binding& binding = bindings[i].buffer != nullptr ? bindings[i] : unused;
    entries[i] = {nullptr, i, binding.buffer, binding.offset, binding.bytes};
  }
  const WGPUBindGroupDescriptor descriptor{
      .layout = group_layout_.get(), .entryCount = entries.size(), .entries = entries.data()};
  return {wgpu().DeviceCreateBindGroup(handle(), &descriptor), wgpu().BindGroupRelease};
}

Handle<WGPUBindGroup> Device::bind_group(const Bindings& bindings) {
  // A kept group would hold a caller's memory after its release, which nobody tells us of.
  const auto is_ours = [&](const Binding& b) { return b.buffer == nullptr || owns(b.buffer); };
  if (!std::ranges::all_of(bindings, is_ours)) return make_bind_group(bindings);
  auto found = bind_groups_.find(bindings);
  if (found == bind_groups_.end()) {
    if (bind_groups_.size() == kMaxRemembered) bind_groups_.clear();
    found = bind_groups_.emplace(bindings, make_bind_group(bindings)).first;
  }
  return {found->second.get(), [](WGPUBindGroup /*kept*/) {}};
}

}  // namespace engram::webgpu
