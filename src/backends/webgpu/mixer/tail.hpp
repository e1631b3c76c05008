// All of the layer that waits for the hidden state.
#pragma once

#include "backends/webgpu/hash/plan.hpp"
#include "backends/webgpu/mixer/weights.hpp"

namespace engram::webgpu {

class Tail {
 public:
  Tail(const Weights& weights, const Plan& plan, int64_t tokens, Scratch& scratch)
      : weights_(weights),
        layer_(weights.layer),
        plan_(plan),
        entries_(scratch.device(tokens * entry_bytes(layer_))) {}

  /// See shaders/mixer/entry.wgsl.
  static int64_t entry_bytes(const MixerConstants& layer);

  // In this order: the gate for every chunk, the output, and last what overwrites the history.
  void gate(Commands& commands, Window chunk, Address projected,
            const Activations& activations) const;
  void add_memory(Commands& commands, const Batch& batch, const Activations& activations) const;
  void commit(Commands& commands, const Batch& batch) const;

 private:
  void bind_entries(Dispatch& dispatch, Window tokens,
                    std::initializer_list<std::string_view> names) const;
  void bind_tokens(Dispatch& dispatch, std::string_view name, Address array, Window tokens) const;

  const Weights& weights_;
  const MixerConstants& layer_;
  const Plan& plan_;
  Address entries_;  // one array, since the convolution reads across any cut
};

}  // namespace engram::webgpu
