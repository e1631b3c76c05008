#include <unistd.h>

#include "backends/webgpu/mixer/pass.hpp"
#include "backends/webgpu/onnx_ops/operators.hpp"
#include "backends/webgpu/table/lookup.hpp"
#include "backends/webgpu/transfers.hpp"
#include "backends/webgpu/webgpu.hpp"

namespace engram::webgpu {
namespace {

class WebGpuBackend final : public Backend {
 public:
  explicit WebGpuBackend(Device& device) : device_(device), transfers_(device) {}

  std::string name() const override { return place().text(); }
  Place place() const override { return device_.place(); }

  Buffer allocate(int64_t bytes) override { return device_.allocate(bytes); }
  int64_t max_buffer_bytes() const override { return device_.window_bytes(); }
  Buffer map_host(void* /*host*/, int64_t /*bytes*/) override { return nullptr; }

  /// WebGPU does not tell. A discrete GPU refuses an allocation that is too much for it. Any other
  /// may take the host's memory until the process is killed, so it is offered half of that.
  int64_t free_bytes() override {
    const int64_t host = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return device_.is_discrete() ? int64_t{1} << 40 : host / 2;
  }

  void zero(Address to, int64_t bytes, Queue /*queue*/) override { transfers_.zero(to, bytes); }
  void copy(const Tensor& to, const Tensor& from, Queue /*queue*/) override {
    transfers_.copy(to, from);
  }
  void upload(Address to, const void* from, int64_t bytes, Queue /*queue*/) override {
    transfers_.upload(to, from, bytes);
  }
  void download(void* to, Address from, int64_t bytes, Queue /*queue*/) override {
    transfers_.download(to, from, bytes);
  }
  void wait(Queue /*queue*/) override { transfers_.wait(); }

  std::unique_ptr<DeviceLayer> new_layer(const MixerSetup& setup) override {
    return make_layer(device_, *this, setup);
  }
  std::unique_ptr<Operators> new_operators() override {
    return std::make_unique<WebGpuOperators>(device_, *this);
  }

  void copy_rows(const RowView& view, IntArray ids, int64_t count, Address to,
                 Queue /*queue*/) override {
    copy_stored_rows(device_, view, ids, count, to);
  }

  /// A device has one queue, which orders everything.
  std::unique_ptr<SideStream> new_side_stream() override { return std::make_unique<SideStream>(); }

 private:
  Device& device_;
  Transfers transfers_;
};

}  // namespace

std::shared_ptr<Backend> make_backend(int32_t index) {
  return std::make_shared<WebGpuBackend>(device_at(index));
}

}  // namespace engram::webgpu
