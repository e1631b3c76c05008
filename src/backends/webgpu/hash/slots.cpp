#include "backends/webgpu/hash/slots.hpp"

namespace engram::webgpu {
namespace {

/// Calls `run` with each window of the slots bound to the array `name`.
void bind_each_window(const Commands& commands, Dispatch& dispatch, std::string_view name,
                      const StateView& state, FunctionRef<void(Window)> run) {
  if (!state) return run({});
  const Device& device = commands.device();
  const int64_t bytes = state.layout.bytes();
  device.fit("a slot", bytes);
  for_each_window(state.slots, (device.window_bytes() - bytes) / state.stride + 1, [&](Window w) {
    dispatch.bind(name, state.data + w.first * state.stride, (w.count - 1) * state.stride + bytes);
    run(w);
  });
}

}  // namespace

void for_each_state_window(const Commands& commands, Dispatch& dispatch, const StateView& state,
                           FunctionRef<void()> run) {
  const SlotLayout& layout = state.layout;
  dispatch.set("slot_stride", state.stride)
      .set("ring_length", layout.length)
      .set("slot_tag", layout.tag)
      .set("max_rollback", layout.max_rollback)
      .set("scales_at", layout.scales_at(0))
      .set("scale_bytes", layout.scale_bytes)
      .set("values_at", layout.value_at(0))
      .set("value_bytes", layout.value_bytes);
  bind_each_window(commands, dispatch, "state", state, [&](Window slots) {
    dispatch.set("first_slot", slots.first).set("window_slots", slots.count);
    run();
  });
}

void copy_slots(Commands& commands, const Plan& plan, int64_t records, const SlotRows& to,
                const SlotRows& from) {
  constexpr int64_t kGroupBytes = 4096;
  const int64_t bytes = to.rows.layout.bytes();
  const int64_t parts = ceil_div(bytes, kGroupBytes);
  Dispatch copy = plan.kernel(commands, "mixer/copy_slots");
  copy.set("slot_bytes", bytes).set("parts", parts);
  const auto rows_of = [](const SlotRows& side, Window w) {
    return vec4(w.first, w.count, side.rows.stride, side.is_scratch);
  };
  bind_each_window(commands, copy, "destination", to.rows, [&](Window written) {
    bind_each_window(commands, copy, "source", from.rows, [&](Window read) {
      copy.set_words("destination_rows", rows_of(to, written))
          .set_words("source_rows", rows_of(from, read))
          .run_groups(records * parts);
    });
  });
}

}  // namespace engram::webgpu
