#include "table/room.hpp"

#include <fstream>
#include <optional>

namespace engram {
namespace {

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

/// The number after the word `key`, or with no key the first in the file.
std::optional<int64_t> number_in(const std::string& path, std::string_view key = {}) {
  std::ifstream file(path);
  file.imbue(std::locale::classic());
  std::string word;
  while (word != key && file >> word) continue;
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The names that one version of control groups gives its files and counters.
struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  std::array<const char*, 2> file_cache;
};

constexpr GroupFiles kVersion1{"/sys/fs/cgroup/memory",
                               "/memory.limit_in_bytes",
                               "/memory.usage_in_bytes",
                               {"total_active_file", "total_inactive_file"}};
constexpr GroupFiles kVersion2{
    "/sys/fs/cgroup", "/memory.max", "/memory.current", {"active_file", "inactive_file"}};

int64_t room_in_group(const std::string& folder, const GroupFiles& files) {
  const std::optional<int64_t> limit = number_in(folder + files.limit);
  if (!limit) return kNoLimit;
  int64_t used = number_in(folder + files.usage).value_or(0);
  for (const char* key : files.file_cache) {
    used -= number_in(folder + "/memory.stat", key).value_or(0);
  }
  return *limit - clamp(used, 0, *limit);
}

/// A container often sees its own group at the mount's top, under a path that is not there.
int64_t room_in_groups(const std::string& root, std::string group, const GroupFiles& files) {
  const std::string mount = root + files.mount;
  int64_t room = room_in_group(mount, files);
  for (; group.starts_with('/') && group.size() > 1; group.resize(group.rfind('/'))) {
    room = std::min(room, room_in_group(mount + group, files));
  }
  return room;
}

std::string size_text(int64_t bytes) {
  return fmt::format("{:.1f} GB ({} bytes)", static_cast<double>(bytes) / 1e9, bytes);
}

}  // namespace

int64_t available_host_bytes(const std::string& root) {
  const std::optional<int64_t> kibibytes = number_in(root + "/proc/meminfo", "MemAvailable:");
  int64_t room = kibibytes ? *kibibytes * 1024 : kNoLimit;
  // Each line is number:controllers:path, and version 2 lists no controllers.
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (controllers.empty() || controllers.find("memory") != std::string::npos) {
      room =
          std::min(room, room_in_groups(root, path, controllers.empty() ? kVersion2 : kVersion1));
    }
  }
  return room;
}

void expect_room(int64_t needed, int64_t free, const std::string& memory,
                 const TableOptions& options) {
  if (needed <= (options.placement == "auto" ? free - free / 5 : free)) return;
  fail(ENGRAM_ERROR_MEMORY,
       "table: \"{}\" needs {} of {}, but only {} are available; \"auto\" picks a place that fits",
       options.placement, size_text(needed), memory, size_text(free));
}

}  // namespace engram
