// The part of the layer that needs the hidden state: the gates, and adding the memory term.
#pragma once

#include "backends/cpu/mixer/projection.hpp"
#include "backends/cpu/mixer/tail.hpp"
#include "backends/host/mixer.hpp"

namespace engram::cpu {

/// Some consecutive tokens of a call.
struct TokenRange {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

/// Works through a call range by range. It holds the values and the norm scales of a window of
/// tokens: those of the current range, and as many before it as the convolution and the slots need.
class MemoryTerm {
 public:
  /// Takes room for a window and for a range of these sizes. The window starts at token 0.
  MemoryTerm(Isa isa, const MixerConstants& layer, int64_t window_tokens, int64_t range_tokens,
             Scratch& scratch);

  /// Forgets the tokens before `kept`.
  void slide(TokenRange kept);

  ConvInputs conv_inputs() const;

  /// Takes a block of the value, whose tokens are counted from `range_begin`.
  void take_value(const ProjectedBlock& block, int64_t range_begin);

  /// Takes the sums of a block of a key, which is not needed again.
  void take_key(const ProjectedBlock& block, int64_t range_begin, const Activations& activations);

  /// Once all the range's blocks are taken: writes the gates of some of its tokens. If `keys` is
  /// not null it has those of the whole call, [tokens, streams, width], in place of take_key.
  void gate(const Batch& batch, TokenRange tokens, int64_t range_begin, const float* keys,
            const Activations& activations) const;

  /// Writes the output's rows `begin` to `end`, of [tokens * streams, width]. Their tokens have
  /// been gated, and so have those before them in their sequences.
  void add(const Batch& batch, int64_t begin, int64_t end, int64_t range_begin,
           const Activations& activations) const;

 private:
  uint8_t* value_of(int64_t token) const;
  float* scales_of(int64_t token) const;
  float* gates_of(int64_t token, int64_t range_begin, const Activations& activations) const;
  GateSums& partial(int64_t token_in_range, int32_t stream, int64_t first) const;
  void write_gates(int64_t token, int64_t range_begin, const float* keys, const void* hidden,
                   float* gates) const;
  TapInput tap_input(const Batch& batch, const Sequence& sequence, int64_t token, int32_t stream,
                     int64_t back) const;
  void write_output(const Batch& batch, const Sequence& sequence, int64_t token, int32_t stream,
                    float gate, const Activations& activations) const;

  const MixerConstants& layer_;
  const LayerShape& shape_;
  TailKernels kernels_;
  Convert to_value_;
  int64_t element_bytes_;
  int64_t first_token_ = 0;  // of the window
  int64_t range_tokens_;
  uint8_t* values_;     // [window, width] in the layer's dtype
  float* scales_;       // [window, streams]
  GateSums* partials_;  // [streams, blocks, range_tokens_]
  float* gates_;        // [range_tokens_, streams]
};

}  // namespace engram::cpu
