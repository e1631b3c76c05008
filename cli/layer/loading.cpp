#include "layer/loading.hpp"

#include <fmt/core.h>

#include <random>

#include "formats/refuse.hpp"
#include "layer/floats.hpp"
#include "system/progress.hpp"

namespace engram::cli {
namespace {

Shape hidden_shape(const engram_layer_info& info, const Shape& ids) {
  return with_axes(ids, {int64_t{info.streams} * info.width});
}

/// The table of --table-from, with those of the layer's options that concern a table.
Table load_table(const LayerOptions& options, const engram_layer_options& layer) {
  const bool is_named = !options.table_tensor.empty();
  const Source from{options.table_from, is_named ? std::nullopt : options.source.layer};
  engram_source source = from.get();
  if (is_named) source.tensor = options.table_tensor.c_str();
  return Table::load(source, {.device = layer.device,
                              .placement = layer.table,
                              .threads = layer.threads,
                              .progress = layer.progress,
                              .progress_user = layer.progress_user,
                              .overlays = layer.overlays});
}

}  // namespace

// Listing the devices would start Vulkan for nothing. CUDA numbers its fastest GPU 0.
std::string resolve_device(const std::string& name) {
  if (name != "auto") return name;
  const engram_status status = engram_device_wait("cuda", nullptr);
  if (status == ENGRAM_ERROR_DEVICE) return "cpu";
  check(status);
  return "cuda";
}

std::vector<Overlay> load_overlays(const std::vector<std::string>& paths) {
  std::vector<Overlay> overlays;
  overlays.reserve(paths.size());
  for (const std::string& path : paths) overlays.push_back(Overlay::load(path));
  return overlays;
}

Layer load_layer(const LayerOptions& options) {
  const std::vector<Overlay> overlays = load_overlays(options.overlays);
  const auto list = Overlay::list(overlays);
  const std::string device = resolve_device(options.device);
  int32_t dtype = ENGRAM_DTYPE_NONE;
  if (!options.dtype.empty()) check(engram_dtype_from_name(options.dtype.c_str(), &dtype));
  Progress progress("loading the table");
  const engram_source source = options.source.get();
  engram_layer_options given{.struct_size = sizeof given,
                             .device = device.c_str(),
                             .table = options.table.c_str(),
                             .projection = options.projection.c_str(),
                             .dtype = dtype,
                             .threads = options.threads,
                             .progress = Progress::report,
                             .progress_user = &progress,
                             .overlays = list.data()};
  std::optional<Table> table;
  if (!options.table_from.empty()) {
    given.embedding = table.emplace(load_table(options, given)).get();
    given.table = nullptr;
    given.overlays = nullptr;
  }
  engram_layer* handle = nullptr;
  check(engram_layer_load(&source, &given, &handle));
  Layer layer(handle);
  if (interrupted()) refuse("interrupted");  // after the last report of progress, or with none
  return layer;
}

std::string describe(const Layer& layer) {
  const auto info = layer.info();
  return fmt::format("{} layer {} on {}, {}, {} table on {}", info.family, info.layer, info.device,
                     engram_dtype_name(info.dtype), info.table_format, info.table);
}

Array zero_hidden(const Layer& layer, const Shape& ids) {
  const auto info = layer.info();
  return Array::zeros(static_cast<engram_dtype>(info.dtype), hidden_shape(info, ids));
}

Array random_hidden(const Layer& layer, const Shape& ids, uint32_t seed) {
  const auto info = layer.info();
  Array hidden = Array::zeros(ENGRAM_FLOAT32, hidden_shape(info, ids));
  // The engine's sequence is the same in every standard library; a distribution's is not.
  std::mt19937 random(seed);
  for (float& value : hidden.as<float>()) value = static_cast<int32_t>(random()) * 0x1p-37F;
  return to_float(std::move(hidden), static_cast<engram_dtype>(info.dtype));
}

}  // namespace engram::cli
