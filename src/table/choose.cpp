// Chooses where a table lives.
#include "table/placement.hpp"

namespace engram {
namespace {

void check_options(const TableOptions& options) {
  const std::string& placement = options.placement;
  if (placement != "auto" && placement != "device" && placement != "host" && placement != "disk") {
    bad_value(R"({}: "{}" is not one of "auto", "device", "host" and "disk")",
              options.placement_argument, placement);
  }
  if (options.cache_bytes < -1) {
    bad_value("cache_bytes: {} is not a size, 0 for the default or -1 for none",
              options.cache_bytes);
  }
  if (!options.shared_name.empty() && placement != "auto" && placement != "host") {
    bad_value(R"(shared_table: it names a copy in host memory, but {} is "{}")",
              options.placement_argument, placement);
  }
}

/// The most that "auto" takes of a GPU. The model may still have to be loaded, and a table loses
/// far less speed on the host than a model does.
int64_t gpu_budget(Memory& device) {
  constexpr int64_t kIfUnknown = int64_t{1} << 30;
  const std::optional<int64_t> free = free_bytes_on(device);
  return free ? *free / 4 : kIfUnknown;
}

/// Null if the rows do not fit there.
std::unique_ptr<Placement> if_it_fits(decltype(place_on_host) open, const RowRange& range,
                                      Memory& device, const TableOptions& options) {
  try {
    return open(range, device, options);
  } catch (const Error& error) {
    if (error.status() != ENGRAM_ERROR_MEMORY) throw;
    return nullptr;
  }
}

/// The caller's memory is copied only when "device" asks for that.
std::unique_ptr<Placement> open_borrowed(const RowRange& range, Memory& device,
                                         const TableOptions& options) {
  const Place place = range.stored().place;
  const std::string& placement = options.placement;
  if (!place.is_host() && place != device.place()) {
    bad_value("table: the array is in {} memory, but the layer runs in {} memory", place.text(),
              device.place().text());
  }
  if (placement == "disk" || (placement == "host" && !place.is_host())) {
    bad_value(R"(table: "{}" is not possible for an array borrowed in {} memory)", placement,
              place.text());
  }
  const bool on_gpu = !place.is_host() || (placement == "device" && !device.place().is_host());
  return on_gpu ? place_on_device(range, device, options) : place_on_host(range, device, options);
}

}  // namespace

std::unique_ptr<Placement> place_table(const StoredMatrix& stored, Memory& device,
                                       const TableOptions& options) {
  check_options(options);
  const RowRange range(stored, options);
  if (!options.shared_name.empty() && !range.is_in_files()) {
    bad_value("shared_table: only a table in files can be shared, and this one is in memory");
  }
  if (range.is_borrowed()) return open_borrowed(range, device, options);

  const std::string& placement = options.placement;
  const bool has_gpu = !device.place().is_host();
  if (placement == "device" && has_gpu) return place_on_device(range, device, options);
  if (placement == "device" || placement == "host") return place_on_host(range, device, options);
  if (placement == "auto") {
    const bool leaves_room = has_gpu && range.bytes() <= gpu_budget(device);
    if (leaves_room && options.shared_name.empty()) {
      if (auto table = if_it_fits(place_on_device, range, device, options)) return table;
    }
    // The host's memory is then the GPU's too, and the model needs it.
    if (!has_gpu || leaves_room || !device.shares_host_memory()) {
      if (auto table = if_it_fits(place_on_host, range, device, options)) return table;
    }
  }
  return place_on_disk(range, options);
}

}  // namespace engram
