#include "backends/cuda/hash/hash.hpp"

#include "backends/cuda/hash/kernels.hpp"

namespace engram::cuda {

CudaHash::CudaHash(Device& device, const HashConstants& hash)
    : device_(device),
      multipliers_(device.constant(hash.description().multipliers)),
      heads_(device.constant(hash.heads())),
      token_map_(device.constant(hash.description().token_map)),
      params_(hash.params()),
      polynomial_(hash.description().polynomial) {
  params_.multipliers = static_cast<const int64_t*>(multipliers_.get());
  params_.heads = static_cast<const HeadRange*>(heads_.get());
  params_.token_map = static_cast<const int32_t*>(token_map_.get());
}

void CudaHash::plan(const Batch& sizes, Scratch& scratch) const {
  scratch.device_array<SequencePlan>(sizes.sequences + 1);
}

void CudaHash::run(const BatchCall& call, Address row_ids, Queue queue) const {
  const Device::Scope scope(device_, queue);
  Scratch scratch = call.scratch;
  auto* plans = scratch.device_array<SequencePlan>(call.batch.sequences + 1);
  hash_tokens({call.batch, params_, nullptr, plans, call.faults.as<FaultRecord>()}, polynomial_,
              row_ids.as<int64_t>(), scope.stream());
}

std::unique_ptr<HashKernels> Device::new_hash_kernels(const HashConstants& hash) {
  return std::make_unique<CudaHash>(*this, hash);
}

}  // namespace engram::cuda
