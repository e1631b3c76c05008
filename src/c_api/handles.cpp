#include "c_api/handles.hpp"

#include "base/threads.hpp"
#include "runtime/devices.hpp"

namespace engram {

LayerOptions to_layer_options(const engram_layer_options* given) {
  const auto in = given == nullptr ? engram_layer_options{} : read_struct("options", given);
  const auto text = [](const char* value, const char* fallback) -> std::string_view {
    return value == nullptr ? fallback : value;
  };
  const std::string_view projection = text(in.projection, "default");
  if (projection != "default" && projection != "fp8") {
    bad_value("projection: '{}' is unknown; use 'default' or 'fp8'", projection);
  }
  expect_thread_count(in.threads);

  LayerOptions options;
  options.dtype = static_cast<DType>(in.dtype);
  options.fp8_projection = projection == "fp8";
  options.threads = in.threads;
  options.table.placement = text(in.table, "auto");
  options.table.shard_rank = in.shard_rank;
  options.table.shard_count = in.shard_count == 0 ? 1 : in.shard_count;
  options.table.cache_bytes = in.cache_bytes;
  options.table.shared_name = text(in.shared_table, "");
  options.table.progress = {in.progress, in.progress_user};
  options.backend = backend_named(text(in.device, "cpu"));
  return options;
}

}  // namespace engram
