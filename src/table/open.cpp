// Chooses where a table lives.
#include "table/placements.hpp"

namespace engram {
namespace {

void check_options(const TableOptions& options) {
  const std::string& placement = options.placement;
  if (placement != "auto" && placement != "device" && placement != "host" && placement != "disk") {
    bad_value(R"(table: "{}" is not one of "auto", "device", "host" and "disk")", placement);
  }
  if (options.cache_bytes < -1) {
    bad_value("cache_bytes: {} is not a size, 0 for the default or -1 for none",
              options.cache_bytes);
  }
  if (!options.shared_name.empty() && placement != "auto" && placement != "host") {
    bad_value(R"(shared_table: it names a copy in host memory, but table is "{}")", placement);
  }
}

/// Null if the rows do not fit there.
std::unique_ptr<Table> if_it_fits(decltype(host_table) open, const RowRange& range, Memory& device,
                                  const TableOptions& options) {
  try {
    return open(range, device, options);
  } catch (const Error& error) {
    if (error.status() != ENGRAM_ERROR_MEMORY) throw;
    return nullptr;
  }
}

/// The caller's memory is copied only when "device" asks for that.
std::unique_ptr<Table> open_borrowed(const RowRange& range, Memory& device,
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
  return on_gpu ? device_table(range, device, options) : host_table(range, device, options);
}

}  // namespace

std::unique_ptr<Table> open_table(const StoredMatrix& stored, Memory& device,
                                  const TableOptions& options) {
  check_options(options);
  const RowRange range(stored, options.shard_rank, options.shard_count);
  if (!options.shared_name.empty() && !range.is_in_files()) {
    bad_value("shared_table: only a table in files can be shared, and this one is in memory");
  }
  if (range.is_borrowed()) return open_borrowed(range, device, options);

  const std::string& placement = options.placement;
  const bool has_gpu = !device.place().is_host();
  if (placement == "device" && has_gpu) return device_table(range, device, options);
  if (placement == "device" || placement == "host") return host_table(range, device, options);
  if (placement == "auto") {
    if (has_gpu && options.shared_name.empty()) {
      if (auto table = if_it_fits(device_table, range, device, options)) return table;
    }
    if (auto table = if_it_fits(host_table, range, device, options)) return table;
  }
  return disk_table(range, device, options);
}

}  // namespace engram
