#include "c_api/handles.hpp"

#include "backends/cpu/table/decode.hpp"
#include "backends/registry/devices.hpp"
#include "base/threads.hpp"

namespace engram {

std::shared_ptr<Backend> to_backend(const char* device) {
  return backend_named(device == nullptr ? "cpu" : device);
}

LayerOptions to_layer_options(const engram_layer_options* given) {
  const auto in = given == nullptr ? engram_layer_options{} : read_struct("options", given);
  const std::string_view projection = in.projection == nullptr ? "default" : in.projection;
  if (projection != "default" && projection != "fp8") {
    bad_value("projection: '{}' is unknown; use 'default' or 'fp8'", projection);
  }
  expect_thread_count(in.threads);

  LayerOptions options;
  options.mixer = {static_cast<DType>(in.dtype), projection == "fp8", [](Encoding encoding) {
                     return cpu::row_decoder(cpu::default_isa(), encoding);
                   }};
  options.threads = in.threads;
  options.table = to_table_options(in, in.table);
  options.overlays = to_overlays(in.overlays);
  if (in.embedding != nullptr) {
    if (!options.overlays.empty()) {
      bad_value("overlay: a table that is loaded already may serve other layers; set it there");
    }
    options.given_table = in.embedding->table;
    const TableOptions& unused = options.table;
    if (unused.placement != "auto" || unused.shard_count != 1 || unused.cache_bytes != 0 ||
        !unused.shared_name.empty()) {
      bad_value(
          "table: one that is loaded already takes no placement, shard, cache_bytes or "
          "shared_table");
    }
  }
  options.backend = to_backend(in.device);
  return options;
}

engram_layer* new_layer(const LayerDescription& description, const LayerOptions& how,
                        const engram_layer_options* given) {
  const auto layer = std::make_shared<Layer>(description, how);
  if (given != nullptr) record_table(read_struct("options", given).overlays, *layer->table());
  return new engram_layer{layer};
}

BatchWithState to_batch(const engram_batch* given) {
  const auto in = read_struct("batch", given);
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name
#define ENGRAM_ARRAY(name, ...) to_tensor(#name, in.name),
  return {{ENGRAM_BATCH_FIELDS(ENGRAM_ARRAY, ENGRAM_BATCH_SKIP, ENGRAM_ARRAY)},
          in.state == nullptr ? nullptr : in.state->state};
#undef ENGRAM_ARRAY
}

Buffer to_owner(engram_owner owner) {
  if (owner.release == nullptr) return nullptr;
  // Any pointer but null, so that the result counts as present.
  static char present;
  return {&present, [owner](void*) { owner.release(owner.user); }};
}

engram_table_stats to_stats(const Table& table) {
  const TableStats stats = table.placement().stats();
  return {.rows = stats.rows,
          .hits = stats.hits,
          .bytes_read = stats.bytes_read,
          .cached_bytes = stats.cached_bytes,
          .seconds_waited = stats.seconds_waited,
          .advice_pending = stats.advice_pending,
          .advice_read = stats.advice_read,
          .advice_dropped = stats.advice_dropped};
}

}  // namespace engram
