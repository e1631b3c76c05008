#pragma once

#include "table/kernels.hpp"

namespace engram {

/// Serves a lookup of stored rows itself, and leaves dequantizing to its subclass.
class HostTableKernels : public TableKernels {
 public:
  void lookup(const Lookup& lookup, Queue queue) const final;

  /// Dequantizes rows `begin` to `end` of a source that is kById or kGathered into `out`:
  /// [end - begin, width] of `dtype`.
  virtual void dequantize(const RowSource& source, int64_t begin, int64_t end, DType dtype,
                          void* out) const = 0;
};

}  // namespace engram
