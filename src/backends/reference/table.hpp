#pragma once

#include "backends/host/table.hpp"

namespace engram::reference {

class ReferenceTable final : public HostTableKernels {
 public:
  void dequantize(const RowSource& source, int64_t begin, int64_t end, DType dtype,
                  void* out) const override {
    const RowView& view = *source.view;
    const int64_t bytes = bytes_of(dtype, view.format.width);
    for (int64_t i = begin; i < end; ++i) {
      uint8_t* to = static_cast<uint8_t*>(out) + (i - begin) * bytes;
      if (const RowBytes row = source.row(i); row.plane[kCodes] != nullptr) {
        decode_row(view.format, row, dtype, to);
      } else {
        memset(to, 0, bytes);
      }
    }
  }
};

}  // namespace engram::reference
