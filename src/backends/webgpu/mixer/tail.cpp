#include "backends/webgpu/mixer/tail.hpp"

#include <algorithm>

#include "backends/webgpu/hash/slots.hpp"

namespace engram::webgpu {
namespace {

int64_t value_at(const LayerShape& shape) {
  return round_up(bytes_of(DType::kF32, 2 * shape.streams), 16);
}

}  // namespace

int64_t Tail::entry_bytes(const MixerConstants& layer) {
  return value_at(layer.shape) + round_up(bytes_of(layer.dtype, layer.shape.width), 16);
}

void Tail::bind_entries(Dispatch& dispatch, Window tokens,
                        std::initializer_list<std::string_view> names) const {
  const int64_t bytes = entry_bytes(layer_);
  for (const std::string_view name : names) {
    dispatch.bind(name, entries_ + tokens.first * bytes, tokens.count * bytes);
  }
  dispatch.set("streams", layer_.shape.streams)
      .set("width", layer_.shape.width)
      .set("first_entry", tokens.first)
      .set("entry_bytes", bytes)
      .set("entry_value_at", value_at(layer_.shape));
}

void Tail::bind_tokens(Dispatch& dispatch, std::string_view name, Address array,
                       Window tokens) const {
  const int64_t bytes = bytes_of(layer_.dtype, layer_.shape.channels());
  dispatch.bind(name, array + tokens.first * bytes, tokens.count * bytes);
}

void Tail::gate(Commands& commands, Window chunk, Address projected,
                const Activations& activations) const {
  const LayerShape& shape = layer_.shape;
  Dispatch gate = plan_.kernel(
      commands, "mixer/gate",
      {dtype_choice(layer_.dtype), access_choice(layer_.dtype, shape.width, {activations.hidden}),
       threads_choice(shape.width, "128")});
  bind_entries(gate, chunk, {"entries", "entry_values"});
  bind_tokens(gate, "hidden", activations.hidden, chunk);
  weights_.gate_weight.bind(gate, "gate_weight");
  const int64_t gate_bytes = bytes_of(DType::kF32, shape.streams);
  gate.bind("projected", projected, chunk.count * weights_.projection.token_bytes())
      .bind("gates", activations.gates + chunk.first * gate_bytes, chunk.count * gate_bytes)
      .set_float("epsilon", layer_.epsilon)
      .set_float("conv_epsilon", layer_.conv_epsilon)
      .set("norms_value", !layer_.value_norm.empty())
      .run_groups(chunk.count * shape.streams);
}

void Tail::add_memory(Commands& commands, const Batch& batch,
                      const Activations& activations) const {
  const LayerShape& shape = layer_.shape;
  const Device& device = commands.device();
  Dispatch tail = plan_.kernel(
      commands, "mixer/tail",
      {dtype_choice(layer_.dtype),
       access_choice(layer_.dtype, shape.width, {activations.hidden, activations.out})});
  weights_.taps.bind(tail, "taps");
  weights_.value_weights.bind(tail, "value_weights");
  tail.set("conv_kernel", shape.conv_kernel)
      .set("dilation", shape.dilation)
      .set("norms_value", !layer_.value_norm.empty());

  const int64_t reach = std::min<int64_t>(shape.conv_history(), batch.tokens - 1);
  const int64_t size =
      std::min(device.fit("the convolution's history", entry_bytes(layer_), reach + 1) - reach,
               device.fit("one token's hidden state", bytes_of(layer_.dtype, shape.channels())));
  for_each_window(batch.tokens, size, [&](Window tokens) {
    const int64_t before = std::min(reach, tokens.first);
    bind_entries(tail, {tokens.first - before, tokens.count + before}, {"entries", "entry_values"});
    bind_tokens(tail, "hidden", activations.hidden, tokens);
    bind_tokens(tail, "out", activations.out, tokens);
    tail.set("first_token", tokens.first);
    for_each_state_window(commands, tail, batch.state, [&] {
      tail.run_threads(tokens.count * shape.streams * quads_of(shape.width));
    });
  });
}

void Tail::commit(Commands& commands, const Batch& batch) const {
  const StateView& state = batch.state;
  if (batch.snapshot_targets) copy_slots(commands, plan_, batch.sequences, {state}, {state});
  // As many groups as an average sequence has new entries.
  const int64_t parts = std::min<int64_t>(
      state.layout.length, ceil_div(batch.tokens, std::max<int64_t>(batch.sequences, 1)));
  const int64_t slots = batch.sequences * (batch.snapshot_targets ? 2 : 1);
  Dispatch commit =
      plan_.kernel(commands, "mixer/commit", {threads_choice(layer_.shape.width, "64")});
  commit.set("parts", parts);
  const int64_t size = commands.device().fit("one token's value", entry_bytes(layer_));
  for_each_window(batch.tokens, size, [&](Window tokens) {
    bind_entries(commit, tokens, {"entries"});
    commit.set("entry_count", tokens.count);
    for_each_state_window(commands, commit, state, [&] { commit.run_groups(slots * parts); });
  });
}

}  // namespace engram::webgpu
