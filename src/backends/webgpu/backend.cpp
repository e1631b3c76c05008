#include "backends/webgpu/fault_flag.hpp"
#include "backends/webgpu/hash/hash.hpp"
#include "backends/webgpu/mixer/mixer.hpp"
#include "backends/webgpu/onnx_ops/operators.hpp"
#include "backends/webgpu/table/lookup.hpp"
#include "backends/webgpu/transfers.hpp"
#include "backends/webgpu/webgpu.hpp"

namespace engram::webgpu {
namespace {

class WebGpuBackend final : public Backend {
 public:
  explicit WebGpuBackend(Device& device)
      : device_(device), transfers_(device), table_(device), operators_(device) {}

  std::string name() const override { return place().text(); }
  Place place() const override { return device_.place(); }

  Buffer allocate(int64_t bytes) override { return device_.allocate(bytes); }
  int64_t max_buffer_bytes() const override { return device_.window_bytes(); }
  Buffer map_host(void* /*host*/, int64_t /*bytes*/) override { return nullptr; }

  Buffer allocate_zeros(int64_t bytes) override { return device_.allocate(bytes); }  // as all are
  bool shares_host_memory() const override { return !device_.is_discrete(); }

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

  std::unique_ptr<HashKernels> new_hash_kernels(const HashConstants& hash) override {
    return std::make_unique<WebGpuHash>(device_, *this, hash);
  }
  std::unique_ptr<MixerKernels> new_mixer_kernels(const MixerSetup& setup) override {
    return new_mixer(device_, *this, setup);
  }
  const TableKernels& table_kernels() override { return table_; }
  const OperatorKernels& operator_kernels() override { return operators_; }

  std::unique_ptr<FaultFlag> new_fault_flag() override {
    return std::make_unique<WebGpuFaultFlag>(device_, transfers_);
  }

  /// A device has one queue, which orders everything.
  std::unique_ptr<SideStream> new_side_stream() override { return std::make_unique<SideStream>(); }

 private:
  Device& device_;
  Transfers transfers_;
  WebGpuTable table_;
  WebGpuOperators operators_;
};

}  // namespace

std::shared_ptr<Backend> make_backend(int32_t index) {
  return std::make_shared<WebGpuBackend>(device_at(index));
}

}  // namespace engram::webgpu
