// Chooses where a table lives.
#include "table/placements.hpp"

namespace engram {

std::unique_ptr<Table> open_table(const StoredMatrix& stored, Memory& device,
                                  const TableOptions& options) {
  const Share share(stored, options.shard_rank, options.shard_count);
  const std::string& placement = options.placement;
  if (placement != "auto" && placement != "device" && placement != "host") {
    bad_value("table: \"{}\" is not one of \"auto\", \"device\" and \"host\"", placement);
  }
  if (device.place().is_host() || placement == "host") return host_table(share, device, options);
  return device_table(share, device, options);
}

}  // namespace engram
