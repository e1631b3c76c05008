#include <atomic>

#include "backends/cuda/common/fault_record.hpp"
#include "backends/cuda/device.hpp"
#include "base/fork.hpp"

namespace engram::cuda {
namespace {

class CudaFaultFlag final : public FaultFlag {
 public:
  explicit CudaFaultFlag(Device& device)
      : device_(device),
        pinned_(device.allocate_pinned(sizeof(FaultMailbox))),
        mailbox_(*new (pinned_.get()) FaultMailbox{}),
        record_(device.constant(std::vector<FaultRecord>{{0, &mailbox_}})) {}

  Address address() const override { return address_of(record_); }

  Fault poll() override {
    const Device::Scope scope(device_);  // a forked child may not have the pinned page
    const std::atomic_ref posted(mailbox_.posted);
    const std::atomic_ref taken(mailbox_.taken);
    if (posted == taken) return {};
    const auto lock = brief_lock();
    if (posted == taken) return {};
    const Fault fault = mailbox_.fault;
    ++taken;
    return fault;
  }

  Fault wait(Queue queue) override {
    device_.expect_no_capture(queue);
    device_.wait(queue);
    release_ended_graphs();
    return poll();
  }

 private:
  Device& device_;
  Buffer pinned_;
  FaultMailbox& mailbox_;
  Buffer record_;
};

}  // namespace

std::unique_ptr<FaultFlag> Device::new_fault_flag() {
  return std::make_unique<CudaFaultFlag>(*this);
}

}  // namespace engram::cuda
