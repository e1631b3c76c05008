// All of the layer that waits for the hidden state.
#pragma once

#include "backends/webgpu/hash/plan.hpp"
#include "backends/webgpu/mixer/weights.hpp"

namespace engram::webgpu {

class Tail {
 public:
  Tail(Memory& memory, const Weights& weights, const Plan& plan)
      : memory_(memory), weights_(weights), layer_(weights.layer), plan_(plan) {}

  /// See shaders/mixer/entry.wgsl.
  static int64_t entry_bytes(const LayerConstants& layer);

  void reserve(int64_t tokens) { entries_.reserve(memory_, tokens * entry_bytes(layer_)); }

  // In this order: the gate for every chunk, the output, and last what overwrites the history.
  void gate(Commands& commands, Window chunk, Address projected,
            const Activations& activations) const;
  void add_memory(Commands& commands, const Batch& batch, const Activations& activations) const;
  void commit(Commands& commands, const Batch& batch) const;

 private:
  void bind_entries(Dispatch& dispatch, Window tokens,
                    std::initializer_list<std::string_view> names) const;
  void bind_tokens(Dispatch& dispatch, std::string_view name, Address array, Window tokens) const;

  Memory& memory_;
  const Weights& weights_;
  const LayerConstants& layer_;
  const Plan& plan_;
  Scratch entries_;  // one buffer, since the convolution reads across any cut
};

}  // namespace engram::webgpu
