#pragma once

#include <memory>

#include "engram/engram.hpp"
#include "formats/array.hpp"

namespace engram::cli {

bool has_cuda_driver();

/// An array where the layer uses it in place, so that a call's time holds no copies: in a CUDA
/// layer's own memory, and otherwise on the host.
class Resident {
 public:
  Resident(const Layer& layer, Array array);

  Tensor tensor() const;

  /// Brings the host's copy up to date.
  Array& fetch();

  /// Replaces the contents by those of an array of the same shape and type.
  void assign(const Array& array);

 private:
  Array host_;
  int32_t device_index_;
  std::shared_ptr<void> device_;  // null when the layer uses host_
};

}  // namespace engram::cli
