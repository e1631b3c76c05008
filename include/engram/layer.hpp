// The layer and its state in C++. engram/layer.h and engram/state.h say what each call does.
#pragma once

#include <memory>
#include <optional>

#include "engram/state.h"
#include "engram/stored_rows.h"
#include "engram/tensor.hpp"

namespace engram {
inline namespace api {

class State {
 public:
  /// Takes ownership.
  explicit State(engram_state* handle) : handle_(handle, engram_state_free) {}
  engram_state* get() const { return handle_.get(); }

  void reset(const Tensor& slots, engram_stream stream = nullptr) const {
    check(engram_state_reset(get(), slots.get(), stream));
  }

  void fork(const Tensor& sources, const Tensor& targets, engram_stream stream = nullptr) const {
    check(engram_state_fork(get(), sources.get(), targets.get(), stream));
  }

  void rollback(const Tensor& slots, const Tensor& counts, engram_stream stream = nullptr) const {
    check(engram_state_rollback(get(), slots.get(), counts.get(), stream));
  }

  std::vector<uint8_t> save(int64_t slot, engram_stream stream = nullptr) const {
    size_t size = 0;
    check(engram_state_save(get(), slot, nullptr, 0, &size, stream));
    std::vector<uint8_t> data(size);
    check(engram_state_save(get(), slot, data.data(), data.size(), &size, stream));
    data.resize(size);
    return data;
  }

  void restore(int64_t slot, std::span<const uint8_t> data, engram_stream stream = nullptr) const {
    check(engram_state_restore(get(), slot, data.data(), data.size(), stream));
  }

 private:
  std::unique_ptr<engram_state, void (*)(engram_state*)> handle_;
};

/// Destroying it before Layer::apply drops the call.
using Pending = std::unique_ptr<engram_pending, void (*)(engram_pending*)>;

/// The fields of engram_batch, for designated initializers.
struct Batch {
  Tensor input_ids = {};
  Tensor cu_seqlens = {};
  State* state = nullptr;
  Tensor slots = {};
  Tensor mask = {};
  Tensor has_state = {};
  Tensor past_ids = {};
  Tensor snapshot_targets = {};
  Tensor snapshot_offsets = {};
  Tensor rows = {};

  engram_batch get() const {
    return {sizeof(engram_batch),
            input_ids.get(),
            cu_seqlens.get(),
            state == nullptr ? nullptr : state->get(),
            slots.get(),
            mask.get(),
            has_state.get(),
            past_ids.get(),
            snapshot_targets.get(),
            snapshot_offsets.get(),
            rows.get()};
  }
};

struct Activations {
  Tensor hidden = {};
  Tensor out = {};  // if absent, the result replaces hidden
  Tensor gates = {};

  engram_activations get() const {
    return {sizeof(engram_activations), hidden.get(),
            out.get() == nullptr ? hidden.get() : out.get(), gates.get()};
  }
};

struct StateOptions {
  int64_t slots = 0;
  int32_t max_rollback = 0;
  Tensor buffer = {};
  std::optional<int64_t> null_slot = {};
};

class Layer {
 public:
  /// Takes ownership.
  explicit Layer(engram_layer* handle) : handle_(handle, engram_layer_free) {}
  engram_layer* get() const { return handle_.get(); }

  /// The options' struct_size is set here.
  static Layer load(const std::string& path, engram_layer_options options = {},
                    std::optional<int32_t> layer = {}, const Tensor& token_map = {}) {
    options.struct_size = sizeof options;
    const engram_source source{sizeof source, path.c_str(), layer ? &*layer : nullptr,
                               token_map.get()};
    engram_layer* handle = nullptr;
    api::check(engram_layer_load(&source, &options, &handle));
    return Layer(handle);
  }

  engram_layer_info info() const { return read<engram_layer_info>(engram_layer_get_info); }
  engram_table_stats stats() const { return read<engram_table_stats>(engram_layer_stats); }

  void set_num_threads(int32_t threads) const {
    api::check(engram_layer_set_num_threads(get(), threads));
  }

  void reserve(int64_t max_tokens, int64_t max_sequences) const {
    api::check(engram_layer_reserve(get(), max_tokens, max_sequences));
  }

  int64_t state_bytes(int32_t max_rollback = 0) const {
    int64_t bytes = 0;
    api::check(engram_layer_state_bytes(get(), max_rollback, &bytes));
    return bytes;
  }

  State new_state(const StateOptions& options) const {
    const engram_state_options given{sizeof given, options.slots, options.max_rollback,
                                     options.buffer.get(),
                                     options.null_slot ? &*options.null_slot : nullptr};
    engram_state* handle = nullptr;
    api::check(engram_layer_new_state(get(), &given, &handle));
    return State(handle);
  }

  void forward(const Batch& batch, const Activations& activations,
               engram_stream stream = nullptr) const {
    const engram_batch tokens = batch.get();
    const engram_activations hidden = activations.get();
    api::check(engram_layer_forward(get(), &tokens, &hidden, stream));
  }

  void row_ids(const Batch& batch, const Tensor& out, engram_stream stream = nullptr) const {
    const engram_batch tokens = batch.get();
    api::check(engram_layer_row_ids(get(), &tokens, out.get(), stream));
  }

  void lookup(const Tensor& row_ids, const Tensor& out, engram_stream stream = nullptr) const {
    api::check(engram_layer_lookup(get(), row_ids.get(), out.get(), stream));
  }

  void lookup_stored(const Tensor& row_ids, const Tensor& out,
                     engram_stream stream = nullptr) const {
    api::check(engram_layer_lookup_stored(get(), row_ids.get(), out.get(), stream));
  }

  void dequantize(const Tensor& stored, const Tensor& out, engram_stream stream = nullptr) const {
    api::check(engram_layer_dequantize(get(), stored.get(), out.get(), stream));
  }

  [[nodiscard]] Pending prefetch(const Batch& batch, engram_stream stream = nullptr) const {
    const engram_batch tokens = batch.get();
    engram_pending* handle = nullptr;
    api::check(engram_layer_prefetch(get(), &tokens, stream, &handle));
    return {handle, engram_pending_free};
  }

  void apply(const Pending& pending, const Activations& activations,
             engram_stream stream = nullptr) const {
    const engram_activations hidden = activations.get();
    api::check(engram_layer_apply(get(), pending.get(), &hidden, stream));
  }

  void check(engram_stream stream = nullptr) const {
    api::check(engram_layer_check(get(), stream));
  }

 private:
  template <class Result>
  Result read(engram_status (*call)(const engram_layer*, Result*)) const {
    Result result{};
    result.struct_size = sizeof result;
    api::check(call(get(), &result));
    return result;
  }

  std::unique_ptr<engram_layer, void (*)(engram_layer*)> handle_;
};

}  // namespace api
}  // namespace engram
