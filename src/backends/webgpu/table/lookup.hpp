#pragma once

#include "backends/webgpu/commands.hpp"
#include "table/kernels.hpp"

namespace engram::webgpu {

/// Records the lookup of some of a call's rows. The lookup's ids and `out` begin with the first of
/// them, and fit a window. Without `faults` the ids go unchecked.
void look_up(Commands& commands, const Lookup& lookup, Window rows);

class WebGpuTable final : public TableKernels {
 public:
  explicit WebGpuTable(Device& device) : device_(device) {}

  void lookup(const Lookup& lookup, Queue queue) const override;

 private:
  Device& device_;
};

}  // namespace engram::webgpu
