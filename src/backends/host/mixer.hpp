#pragma once

#include "backends/host/hash.hpp"
#include "mixer/kernels.hpp"

namespace engram {

/// The convolution's input for a call's tokens, in its rank-one form.
struct ConvInputs {
  const float* scales;    // [tokens, streams]; zero for a masked token
  const uint8_t* values;  // [tokens] of [width] in the layer's dtype
  int64_t value_stride;   // in bytes
  int64_t first_token;    // the token of the first entry
};

/// The parts of a mixer that are bookkeeping rather than arithmetic.
class HostMixerKernels : public MixerKernels {
 public:
  explicit HostMixerKernels(const MixerSetup& setup)
      : constants_(setup.constants), hash_(static_cast<const HostHashKernels&>(*setup.hash)) {}

  void begin_prefetch(const MixerCall& given, const ArrayCopies& copies, Queue queue) const final;
  void edit(const SlotEdit& edit, Scratch& scratch, Queue queue) const final;

  const MixerConstants& constants() const { return constants_; }
  const HostHashKernels& hash() const { return hash_; }

  /// Writes a live sequence's snapshot and then its slot. Its history is gone afterwards, so this
  /// comes after every read of it. `inputs` has the last layout.length tokens before each cut.
  /// A mixer that works in ranges of tokens gives each in turn: a cut is written with the range
  /// that has the token before it, and a cut at the start with the first token's.
  void commit(const Batch& batch, const Sequence& sequence, const ConvInputs& inputs,
              int64_t range_begin = 0, int64_t range_end = kMaxTokens) const;

 private:
  void write_slot(const Batch& batch, const Sequence& sequence, const ConvInputs& inputs,
                  int64_t count, uint8_t* target) const;

  const MixerConstants& constants_;
  const HostHashKernels& hash_;
};

}  // namespace engram
