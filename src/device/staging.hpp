#pragma once

#include <vector>

#include "device/backend.hpp"
#include "device/scratch.hpp"

namespace engram {

/// Makes a call's arrays what kernels need: contiguous, aligned and in the device's memory. An
/// array that is so already is passed on as it is, and an absent one stays absent.
class Staging {
 public:
  /// The copies are taken from `scratch`.
  Staging(Backend& device, Scratch& scratch)
      : device_(device), place_(device.place()), scratch_(scratch) {}

  /// A host array made contiguous, so that the host can check it; any other as it is.
  Tensor make_contiguous(const Tensor& tensor);

  /// With `apart` it is never `tensor` itself, which the caller may then change.
  Tensor input(std::string_view name, const Tensor& tensor, Queue queue, bool apart = false);

  /// Like make_contiguous(), but an array on the device is fetched too, which waits for it.
  Tensor to_host(std::string_view name, const Tensor& tensor, Queue queue);

  /// The array for the kernel to write, whole. Its contents reach `tensor` in finish(). With
  /// `apart` it is never `tensor` itself, which the kernel can then read.
  Tensor output(std::string_view name, const Tensor& tensor, bool apart = false);

  /// For a call that was refused and will be made again: its outputs may be gone by then.
  void forget_outputs() { outputs_.clear(); }

  /// An uninitialised contiguous host array of this shape and type.
  Tensor host_like(const Tensor& tensor);

  /// Waits for the device only if an output is on the host, and tells whether it did.
  bool finish(Queue queue);

 private:
  struct Output {
    Tensor wanted;
    Tensor written;
    // For a GPU's strided host array. Made early, since finish() follows the write of a state.
    Tensor download;
  };

  bool is_usable(std::string_view name, const Tensor& tensor) const;
  Tensor device_like(const Tensor& tensor);

  Backend& device_;
  Place place_;
  Scratch& scratch_;
  std::vector<Output> outputs_;
};

}  // namespace engram
