#pragma once

#include "backends/webgpu/constant.hpp"
#include "backends/webgpu/hash/plan.hpp"

namespace engram::webgpu {

constexpr int32_t kIdBytes = sizeof(int64_t);

class WebGpuHash final : public HashKernels {
 public:
  /// `memory` is the device's.
  WebGpuHash(Device& device, Memory& memory, const HashConstants& hash);

  const HashDescription& description() const { return hash_; }

  void plan(const Batch& sizes, Scratch& scratch) const override;
  void run(const BatchCall& call, Address row_ids, Queue queue) const override;

  /// For some tokens of a checked batch. `row_ids` begins with theirs, which fit a window.
  void hash(Commands& commands, const Plan& plan, Window tokens, Address row_ids) const;

 private:
  Device& device_;
  const HashDescription& hash_;
  Constant multipliers_;
  Constant heads_;
  Constant token_map_;
};

}  // namespace engram::webgpu
