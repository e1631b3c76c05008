#pragma once

#include "base/buffer.hpp"
#include "base/tensor.hpp"

namespace engram {

/// A host array, or a copy of it if it is strided or misaligned: for a call that has no workspace.
class ContiguousHostArray {
 public:
  ContiguousHostArray() = default;
  explicit ContiguousHostArray(const Tensor& array) : tensor_(array) {
    if (!array || (array.is_contiguous() && array.position() % bytes_of(array.dtype) == 0)) return;
    copy_ = allocate_host(array.bytes());
    tensor_ = Tensor::dense(address_of(copy_), array.dtype, array.shape);
    copy_on_host(tensor_, array);
  }

  const Tensor& tensor() const { return tensor_; }

 private:
  Buffer copy_;
  Tensor tensor_;
};

}  // namespace engram
