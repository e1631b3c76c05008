// The layer in C++. engram/layer.h and engram/state.h say what each call does.
#pragma once

#include <memory>
#include <optional>

#include "engram/hasher.hpp"
#include "engram/stored_rows.h"
#include "engram/table.hpp"

namespace engram {
inline namespace api {

/// Destroying it before Layer::apply drops the call.
using Pending = std::unique_ptr<engram_pending, void (*)(engram_pending*)>;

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
  engram_owner buffer_owner = {};
};

class Layer {
 public:
  /// Takes ownership.
  explicit Layer(engram_layer* handle) : handle_(handle, engram_layer_free) {}
  engram_layer* get() const { return handle_.get(); }

  /// Both struct_size are set here.
  static Layer load(engram_source source, engram_layer_options options = {}) {
    source.struct_size = sizeof source;
    options.struct_size = sizeof options;
    engram_layer* handle = nullptr;
    api::check(engram_layer_load(&source, &options, &handle));
    return Layer(handle);
  }
  static Layer load(const std::string& path, const engram_layer_options& options = {},
                    std::optional<int32_t> layer = {}, const Tensor& token_map = {}) {
    engram_source source{};
    source.path = path.c_str();
    source.layer = layer ? &*layer : nullptr;
    source.token_map = token_map.get();
    return load(source, options);
  }

  Hasher hasher() const {
    engram_hasher* handle = nullptr;
    api::check(engram_layer_get_hasher(get(), &handle));
    return Hasher(handle);
  }

  Table embedding() const {
    engram_table* handle = nullptr;
    api::check(engram_layer_get_table(get(), &handle));
    return Table(handle);
  }

  engram_layer_info info() const { return read_from(engram_layer_get_info, get()); }
  engram_table_stats stats() const { return read_from(engram_layer_stats, get()); }

  void set_num_threads(int32_t threads) const {
    api::check(engram_layer_set_num_threads(get(), threads));
  }

  void reserve(int64_t max_tokens, int64_t max_sequences) const {
    api::check(engram_layer_reserve(get(), max_tokens, max_sequences));
  }

  int64_t workspace_bytes(int64_t max_tokens, int64_t max_sequences) const {
    int64_t bytes = 0;
    api::check(engram_layer_workspace_bytes(get(), max_tokens, max_sequences, &bytes));
    return bytes;
  }

  void reserve(int64_t max_tokens, int64_t max_sequences, const Tensor& buffer,
               engram_owner owner = {}) const {
    api::check(engram_layer_reserve_in(get(), max_tokens, max_sequences, buffer.get(), owner));
  }

  int64_t state_bytes(int32_t max_rollback = 0) const {
    int64_t bytes = 0;
    api::check(engram_layer_state_bytes(get(), max_rollback, &bytes));
    return bytes;
  }

  State new_state(const StateOptions& options) const {
    const engram_state_options given{sizeof given,
                                     options.slots,
                                     options.max_rollback,
                                     options.buffer.get(),
                                     options.null_slot ? &*options.null_slot : nullptr,
                                     options.buffer_owner};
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

  void advise(const Batch& batch, engram_stream stream = nullptr) const {
    const engram_batch tokens = batch.get();
    api::check(engram_layer_advise(get(), &tokens, stream));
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
  void poll() const { api::check(engram_layer_poll(get())); }

 private:
  std::unique_ptr<engram_layer, void (*)(engram_layer*)> handle_;
};

}  // namespace api
}  // namespace engram
