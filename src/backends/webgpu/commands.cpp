#include "backends/webgpu/commands.hpp"

#include "base/error.hpp"

namespace engram::webgpu {

Dispatch& Dispatch::bind(std::string_view name, Address array, int64_t bytes,
                         int32_t element_bytes) {
  const Shader::Array& slot = pipeline_.shader.array(name);
  Binding binding;
  std::array<uint32_t, 2> view{};
  if (array && bytes > 0) {
    const Device& device = commands_.device();
    device.fit(name, bytes);
    // A whole buffer where that fits, so that one bind group serves calls of any size.
    int64_t begin = 0;
    int64_t end = commands_.expect_inside(name, array, bytes) / 4 * 4;
    if (end > device.window_bytes()) {
      begin = array.offset / kBindingAlignment * kBindingAlignment;
      end = round_up(array.offset + bytes, 4);
    }
    binding = {buffer_of(array), static_cast<uint64_t>(begin), static_cast<uint64_t>(end - begin)};
    view = {static_cast<uint32_t>(array.offset - begin), static_cast<uint32_t>(element_bytes)};
  }
  bindings_[slot.binding] = binding;
  store(&params_[slot.view_offset], view);
  return *this;
}

Dispatch& Dispatch::set_bytes(std::string_view name, const void* value, size_t bytes) {
  const Shader::Param& param = pipeline_.shader.param(name);
  memcpy(&params_[param.offset], value, std::min<size_t>(bytes, param.bytes));
  return *this;
}

void Dispatch::run(int64_t items, int64_t groups) {
  if (items == 0) return;
  set("items", items);
  commands_.dispatch(pipeline_, bindings_, params_, groups);
}

Commands::Commands(Device& device)
    : device_(device),
      scope_(device),
      encoder_(wgpu().DeviceCreateCommandEncoder(device.handle(), nullptr),
               wgpu().CommandEncoderRelease),
      pass_(nullptr, wgpu().ComputePassEncoderRelease) {
  device.params().trim();
}

int64_t Commands::expect_inside(std::string_view name, Address array, int64_t bytes) {
  const auto size = static_cast<int64_t>(wgpu().BufferGetSize(buffer_of(array)));
  if (array.offset < 0 || array.offset > size || round_up(array.offset + bytes, 4) > size) {
    bad_value("{}: {} bytes from byte {} on, as whole 4-byte words, leave their buffer of {}", name,
              bytes, array.offset, size);
  }
  if (device_.is_mapped(buffer_of(array))) bad_value("{}: its buffer is mapped", name);
  return size;
}

void Commands::clear(Address to, int64_t bytes) {
  end_pass();
  wgpu().CommandEncoderClearBuffer(encoder_.get(), buffer_of(to), to.offset, bytes);
}

void Commands::copy(Address to, Address from, int64_t bytes) {
  end_pass();
  wgpu().CommandEncoderCopyBufferToBuffer(encoder_.get(), buffer_of(from), from.offset,
                                          buffer_of(to), to.offset, bytes);
}

void Commands::dispatch(const Pipeline& pipeline, Bindings& bindings, const Params& params,
                        int64_t groups) {
  const auto [page, offset] = device_.params().add(params);
  bindings.back() = {page, 0, sizeof(params)};

  if (!pass_) pass_.reset(wgpu().CommandEncoderBeginComputePass(encoder_.get(), nullptr));
  wgpu().ComputePassEncoderSetPipeline(pass_.get(), pipeline.handle.get());
  wgpu().ComputePassEncoderSetBindGroup(pass_.get(), 0, device_.bind_group(bindings).get(), 1,
                                        &offset);
  const int64_t rows = ceil_div(groups, device_.max_groups());
  wgpu().ComputePassEncoderDispatchWorkgroups(pass_.get(), ceil_div(groups, rows), rows, 1);
}

void Commands::end_pass() {
  if (pass_) wgpu().ComputePassEncoderEnd(pass_.get());
  pass_.reset();
}

void Commands::submit() {
  end_pass();
  device_.params().flush();
  WGPUCommandBuffer recorded = wgpu().CommandEncoderFinish(encoder_.get(), nullptr);
  const Handle<WGPUCommandBuffer> owner(recorded, wgpu().CommandBufferRelease);
  scope_.check();
  wgpu().QueueSubmit(device_.queue(), 1, &recorded);
}

}  // namespace engram::webgpu
