#include "table/room.hpp"

#include "base/control_groups.hpp"
#include "base/kernel_files.hpp"
#include "base/portable.hpp"

namespace engram {
namespace {

std::string size_text(int64_t bytes) {
  return fmt::format("{:.1f} GB ({} bytes)", static_cast<double>(bytes) / 1e9, bytes);
}

}  // namespace

int64_t available_host_bytes(const std::string& root) {
  const std::optional<int64_t> kibibytes = number_in(root + "/proc/meminfo", "MemAvailable:");
  return std::min(kibibytes ? *kibibytes * 1024 : INT64_MAX, cgroup_free_bytes(root));
}

void expect_room(int64_t needed, int64_t free, const std::string& memory,
                 const TableOptions& options) {
  if (needed <= (options.placement == "auto" ? free - free / 5 : free)) return;
  fail(ENGRAM_ERROR_MEMORY,
       "table: \"{}\" needs {} of {}, but only {} are available; \"auto\" picks a place that fits",
       options.placement, size_text(needed), memory, size_text(free));
}

}  // namespace engram
