#pragma once

#include "hash/kernels.hpp"

namespace engram {

class HostHashKernels final : public HashKernels {
 public:
  explicit HostHashKernels(const HashConstants& hash)
      : hash_(hash.params()),
        heads_(hash.description().heads()),
        polynomial_(hash.description().polynomial) {}

  const HashParams& params() const { return hash_; }

  void run(const BatchCall& call, Address row_ids, Queue queue) const override;

  /// row_ids: [end - begin, heads].
  void hash_tokens(const Batch& batch, int64_t begin, int64_t end, int64_t* row_ids) const;

 private:
  HashParams hash_;
  int32_t heads_;
  bool polynomial_;
};

}  // namespace engram
