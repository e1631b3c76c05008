#pragma once

#include <algorithm>

#include "backends/host/table.hpp"

namespace engram::reference {

class ReferenceTable final : public HostTableKernels {
 public:
  void dequantize(const RowSource& source, int64_t begin, int64_t end, DType dtype,
                  void* out) const override {
    const RowFormat& format = source.view->format;
    std::vector<float> values(format.width);
    for (int64_t i = begin; i < end; ++i) {
      std::ranges::fill(values, 0.0F);
      if (const RowBytes row = source.row(i); row.plane[kCodes] != nullptr) {
        decode_row(format, row, DType::kF32, values.data());
        if (source.overlay.index) source.overlay.index.apply(row.id, format.width, values.data());
      }
      for (int32_t k = 0; k < format.width; ++k) {
        store_float(dtype, out, (i - begin) * format.width + k, values[k]);
      }
    }
  }
};

}  // namespace engram::reference
