#pragma once

#include "backends/cuda/device.hpp"

namespace engram::cuda {

/// A CUDA event without timing. Its device is current for record() and order().
class Event {
 public:
  explicit Event(Device& device) : device_(device) {
    const Device::Scope scope(device);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    event_ = device.own(event, cudaEventDestroy);
  }

  void record(cudaStream_t stream) const {
    check(cudaEventRecord(event_.get(), stream), "recording an event");
  }

  /// The stream's later work waits for the event. One that was never recorded holds nothing back.
  void order(cudaStream_t stream) const {
    check(cudaStreamWaitEvent(stream, event_.get()), "ordering two streams");
  }

  /// These two leave any capture alone, unlike a wait for a stream or for the device. On a device
  /// that has failed, nothing runs any more.
  void wait() const noexcept {
    device_.quietly([&] { cudaEventSynchronize(event_.get()); });
  }
  bool has_passed() const {
    const Device::OutsideCapture outside;
    return cudaEventQuery(event_.get()) != cudaErrorNotReady;
  }

 private:
  Device& device_;
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace engram::cuda
