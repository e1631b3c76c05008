// Copies to, from and within a device. WebGPU's own take whole words; these take any bytes.
#pragma once

#include "backends/webgpu/commands.hpp"

namespace engram::webgpu {

/// Without a source it writes zeros.
void copy_bytes(Commands& commands, Address to, Address from, int64_t bytes);

class Transfers {
 public:
  explicit Transfers(Device& device) : device_(device) {}

  void zero(Address to, int64_t bytes);
  void copy(const Tensor& to, const Tensor& from);
  void upload(Address to, const void* from, int64_t bytes);
  void download(void* to, Address from, int64_t bytes);
  void wait();

 private:
  void upload_piece(Address to, const uint8_t* from, int64_t bytes);
  void download_piece(uint8_t* to, Address from, int64_t bytes);

  Device& device_;
  // These are used inside a scope of the device.
  int64_t unfinished_bytes_ = 0;  // uploaded since the last wait
  Buffer bounce_;
  Buffer readback_;
};

}  // namespace engram::webgpu
