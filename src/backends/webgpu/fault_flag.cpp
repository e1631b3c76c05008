#include "backends/webgpu/fault_flag.hpp"

#include <utility>

namespace engram::webgpu {

WebGpuFaultFlag::WebGpuFaultFlag(Device& device, Transfers& transfers)
    : device_(device),
      transfers_(transfers),
      words_(device.allocate(sizeof(FaultWords))),  // a buffer starts as zeros
      readback_(
          device.allocate(sizeof(FaultWords), WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst)) {}

void WebGpuFaultFlag::start_readback() {
  Commands commands(device_);
  commands.copy(address_of(readback_), address(), sizeof(FaultWords));
  commands.clear(address(), sizeof(FaultWords));
  commands.submit();
  unread_ = false;
  status_ = std::make_shared<Status>();
  const auto keep = [](WGPUMapAsyncStatus result, WGPUStringView /*message*/, void* place,
                       void* /*unused*/) {
    const std::unique_ptr<std::shared_ptr<Status>> status(
        static_cast<std::shared_ptr<Status>*>(place));
    **status = result;
  };
  wgpu().BufferMapAsync(
      buffer_of(address_of(readback_)), WGPUMapMode_Read, 0, sizeof(FaultWords),
      {nullptr, WGPUCallbackMode_AllowSpontaneous, keep, new std::shared_ptr(status_)});
}

/// If it has arrived.
void WebGpuFaultFlag::end_readback() {
  if (status_ && *status_ == WGPUMapAsyncStatus{}) wgpu().DevicePoll(device_.handle(), 0, nullptr);
  if (!status_ || *status_ == WGPUMapAsyncStatus{}) return;
  // A device that was lost says so in its next call.
  if (*std::exchange(status_, nullptr) != WGPUMapAsyncStatus_Success) return;
  WGPUBuffer buffer = buffer_of(address_of(readback_));
  const auto words =
      load<FaultWords>(wgpu().BufferGetConstMappedRange(buffer, 0, sizeof(FaultWords)));
  wgpu().BufferUnmap(buffer);
  if (words.is_set == 0 || seen_) return;
  seen_ = {words.kind, words.index, load<int64_t>(&words.value), load<int64_t>(&words.limit)};
}

void WebGpuFaultFlag::note_call() {
  const Device::Scope scope(device_);
  unread_ = true;
  if (!status_) start_readback();
}

Fault WebGpuFaultFlag::poll() {
  const Device::Scope scope(device_);
  end_readback();
  if (!status_ && unread_) start_readback();
  return std::exchange(seen_, {});
}

Fault WebGpuFaultFlag::wait(Queue /*queue*/) {
  const Device::Scope scope(device_);
  unread_ = true;  // a prefetch's checks have had no readback yet
  while (status_ || unread_) {
    if (!status_) start_readback();
    transfers_.wait();
    end_readback();
  }
  return std::exchange(seen_, {});
}

}  // namespace engram::webgpu
