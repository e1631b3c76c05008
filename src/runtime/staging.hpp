#pragma once

#include <vector>

#include "backends/interface/backend.hpp"

namespace engram {

/// Makes a call's arrays what kernels need: contiguous, aligned and in the device's memory. An
/// array that is so already is passed on as it is, and an absent one stays absent. The copies'
/// memory is kept for the next call.
class Staging {
 public:
  explicit Staging(Backend& device) : device_(device) {}

  /// Ends the life of all earlier results.
  void clear();

  /// A host array made contiguous, so that the host can check it; any other as it is.
  Tensor make_contiguous(const Tensor& tensor);

  Tensor input(std::string_view name, const Tensor& tensor, Queue queue);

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
  std::vector<Scratch> host_buffers_;
  std::vector<Scratch> device_buffers_;
  size_t host_used_ = 0;
  size_t device_used_ = 0;
  std::vector<Output> outputs_;
};

}  // namespace engram
