#pragma once

#include <atomic>

#include "backends/webgpu/transfers.hpp"
#include "device/backend.hpp"

namespace engram::webgpu {

/// As shaders/lib/faults.wgsl writes it.
struct FaultWords {
  uint32_t is_set;
  FaultKind kind;
  uint32_t index;
  std::array<uint32_t, 2> value;
  std::array<uint32_t, 2> limit;
};
static_assert(static_cast<int>(FaultKind::kOperatorOffset) == 21, "the shader has the numbers");

/// No kernel can write to the host, so each call is followed by a copy of the words into a buffer
/// that is then mapped. One such readback is in flight at a time.
class WebGpuFaultFlag final : public FaultFlag {
 public:
  WebGpuFaultFlag(Device& device, Transfers& transfers);

  Address address() const override { return address_of(words_); }
  Fault poll() override;
  Fault wait(Queue queue) override;
  void note_call() override;

 private:
  using Status = std::atomic<WGPUMapAsyncStatus>;

  void start_readback();
  void end_readback();

  Device& device_;
  Transfers& transfers_;
  Buffer words_;
  Buffer readback_;
  // The rest is used inside a scope of the device.
  std::shared_ptr<Status> status_;  // of the readback in flight, whose callback may outlive this
  bool unread_ = false;             // a call has come after that readback
  Fault seen_;
};

}  // namespace engram::webgpu
