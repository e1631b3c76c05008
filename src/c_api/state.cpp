#include "mixer/state.hpp"

#include "c_api/handles.hpp"
#include "mixer/saved_state.hpp"

namespace {

using engram::guarded;
using engram::required;
using engram::to_tensor;

engram::State& state_of(engram_state* handle) { return *required("state", handle).state; }

}  // namespace

engram_status engram_layer_state_bytes(const engram_layer* layer, int32_t max_rollback,
                                       int64_t* bytes) {
  return guarded([&] {
    required("bytes", bytes) = engram::layer_of(layer).mixer()->slot_layout(max_rollback).bytes();
  });
}

engram_status engram_layer_new_state(engram_layer* layer, const engram_state_options* options,
                                     engram_state** state) {
  return guarded([&] {
    const auto in = engram::read_struct("options", options);
    const engram::Buffer owner = engram::to_owner(in.buffer_owner);
    engram_state*& result = required("state", state);
    engram::StateOptions how{in.slots, in.max_rollback, to_tensor("buffer", in.buffer), owner};
    if (in.null_slot != nullptr) how.null_slot = *in.null_slot;
    result =
        new engram_state{std::make_shared<engram::State>(engram::layer_of(layer).mixer(), how)};
  });
}

void engram_state_free(engram_state* state) { delete state; }

engram_status engram_state_reset(engram_state* state, const engram_tensor* slots,
                                 engram_stream stream) {
  return guarded([&] { state_of(state).reset(to_tensor("slots", slots), stream); });
}

engram_status engram_state_fork(engram_state* state, const engram_tensor* sources,
                                const engram_tensor* targets, engram_stream stream) {
  return guarded([&] {
    state_of(state).fork(to_tensor("sources", sources), to_tensor("targets", targets), stream);
  });
}

engram_status engram_state_rollback(engram_state* state, const engram_tensor* slots,
                                    const engram_tensor* counts, engram_stream stream) {
  return guarded([&] {
    state_of(state).rollback(to_tensor("slots", slots), to_tensor("counts", counts), stream);
  });
}

engram_status engram_state_save(engram_state* state, int64_t slot, void* data, size_t capacity,
                                size_t* size, engram_stream stream) {
  return guarded([&] {
    engram::State& from = state_of(state);
    size_t& result = required("size", size);
    if (data == nullptr) {
      result = engram::max_saved_bytes(from.slot_kind());
      return;
    }
    const std::vector<uint8_t> saved = from.save(slot, stream);
    if (saved.size() > capacity) {
      engram::bad_value("capacity: it is {} bytes, but this slot needs {}", capacity, saved.size());
    }
    memcpy(data, saved.data(), saved.size());
    result = saved.size();
  });
}

engram_status engram_state_restore(engram_state* state, int64_t slot, const void* data, size_t size,
                                   engram_stream stream) {
  return guarded([&] {
    const auto* bytes = static_cast<const uint8_t*>(data);
    state_of(state).restore(slot, {size == 0 ? nullptr : &required("data", bytes), size}, stream);
  });
}
