#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "backends/host/table.hpp"

namespace engram::cpu {

class CpuTable final : public HostTableKernels {
 public:
  explicit CpuTable(Isa isa) : isa_(isa) {}

  void dequantize(const RowSource& source, int64_t begin, int64_t end, DType dtype,
                  void* out) const override;

 private:
  Isa isa_;
};

}  // namespace engram::cpu
