#pragma once

#include "backends/cuda/device.hpp"
#include "hash/kernels.hpp"

namespace engram::cuda {

class CudaHash final : public HashKernels {
 public:
  CudaHash(Device& device, const HashConstants& hash);

  /// Points into the device's memory.
  const HashParams& params() const { return params_; }

  void plan(const Batch& sizes, Scratch& scratch) const override;
  void run(const BatchCall& call, Address row_ids, Queue queue) const override;

 private:
  Device& device_;
  Buffer multipliers_;
  Buffer heads_;
  Buffer token_map_;
  HashParams params_;
  bool polynomial_;
};

}  // namespace engram::cuda
