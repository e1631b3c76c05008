#pragma once

#include "backends/interface/backend.hpp"

namespace engram {

/// The convolution's input for a call's tokens, in its rank-one form.
struct ConvInputs {
  const float* scales;    // [tokens, streams]; zero for a masked token
  const uint8_t* values;  // [tokens] of [width] in the layer's dtype
  int64_t value_stride;   // in bytes
  int64_t first_token;    // the token of the first entry
};

/// The parts of a pass that are bookkeeping rather than arithmetic.
class HostPass : public Pass {
 public:
  explicit HostPass(const LayerConstants& layer) : layer_(layer), hash_(layer.hash_params()) {}

  void hash(const Batch& batch, Address row_ids, Queue queue) final;
  void reset(const SlotEdit& edit, Queue queue) final;
  void fork(const SlotEdit& edit, Queue queue) final;
  void rollback(const SlotEdit& edit, Queue queue) final;

 protected:
  const LayerConstants& layer() const { return layer_; }

  /// row_ids: [end - begin, heads].
  void hash_tokens(const Batch& batch, int64_t begin, int64_t end, int64_t* row_ids) const;

  /// Writes a live sequence's snapshot and then its slot. Its history is gone afterwards, so this
  /// comes after every read of it. `inputs` has the last layout.length tokens before each cut.
  /// A pass that works in ranges of tokens gives each in turn: a cut is written with the range that
  /// has the token before it, and a cut at the start with the first token's.
  void commit(const Batch& batch, const Sequence& sequence, const ConvInputs& inputs,
              int64_t range_begin = 0, int64_t range_end = kMaxTokens) const;

 private:
  void write_slot(const Batch& batch, const Sequence& sequence, const ConvInputs& inputs,
                  int64_t count, uint8_t* target) const;

  const LayerConstants& layer_;
  HashParams hash_;
  Scratch fork_sources_;
};

}  // namespace engram
