// What a backend provides for the hash.
#pragma once

#include <vector>

#include "batch/arguments.hpp"
#include "description/hash.hpp"

namespace engram {

/// A hash in the form that kernels read, in host memory.
class HashConstants {
 public:
  explicit HashConstants(HashDescription description);

  const HashDescription& description() const { return description_; }
  const std::vector<HeadRange>& heads() const { return heads_; }

  /// Points into this object.
  HashParams params() const;

 private:
  HashDescription description_;
  std::vector<HeadRange> heads_;
};

/// What every kernel of a call on a batch is given.
struct BatchCall {
  Batch batch;
  Scratch scratch{};  // as it was before the kernels' plan() took their arrays
  Address faults;     // see FaultFlag
};

/// A hash's constants on a device. Any thread may use it.
class HashKernels {
 public:
  virtual ~HashKernels() = default;

  /// Takes the arrays that run() needs for a batch of these sizes.
  virtual void plan(const Batch& /*sizes*/, Scratch& /*scratch*/) const {}

  /// row_ids: [tokens, heads] int64; kNoRow for a token that passes through or is skipped, and
  /// kBadRow in a sequence at fault.
  virtual void run(const BatchCall& call, Address row_ids, Queue queue) const = 0;
};

}  // namespace engram
