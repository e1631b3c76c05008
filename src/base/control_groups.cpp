#include "base/control_groups.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <vector>

#include "base/kernel_files.hpp"
#include "base/portable.hpp"

namespace engram {
namespace {

constexpr int64_t kNoLimit = INT64_MAX;

struct Group {
  std::string folder;
  bool version2 = false;
};

/// "cpu" is in "rw,cpu,cpuacct", but not in "cpuset".
bool is_among(const std::string& word, const std::string& list) {
  return (',' + list + ',').find(',' + word + ',') != std::string::npos;
}

/// mountinfo writes a space or a backslash as a backslash and three octal digits.
std::string unescaped(std::string path) {
  for (size_t at = path.find('\\'); at != path.npos && at + 3 < path.size();
       at = path.find('\\', at + 1)) {
    unsigned char code = 0;
    std::from_chars(&path[at + 1], &path[at + 4], code, 8);
    path.replace(at, 4, 1, static_cast<char>(code));
  }
  return path;
}

/// The process's group in the hierarchy of a version 1 controller, or for "" in that of version 2.
std::string own_group(const std::string& root, const std::string& controller) {
  std::ifstream lines(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    if (is_among(controller, controllers)) return path;
  }
  return "";
}

/// The process's groups and all above them that are mounted. A container's mount often shows only
/// its own part of the hierarchy, whose path then begins that of the process.
std::vector<Group> groups_of(const std::string& root, const std::string& controller) {
  std::vector<Group> groups;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const size_t dash = line.find(" - cgroup");
    if (dash == line.npos) continue;
    std::string unused;
    std::string top;
    std::string mount;
    std::string type;
    std::string options;
    std::istringstream(line) >> unused >> unused >> unused >> top >> mount;
    std::istringstream(line.substr(dash)) >> unused >> type >> unused >> options;
    const bool version2 = type == "cgroup2";
    if (!version2 && !is_among(controller, options)) continue;
    top = top == "/" ? "" : unescaped(top);
    std::string path = own_group(root, version2 ? "" : controller);
    if (!(path + '/').starts_with(top + '/')) continue;
    for (path.erase(0, top.size());; path.resize(path.rfind('/'))) {
      groups.push_back({root + unescaped(mount) + path + '/', version2});
      if (path.size() <= 1) break;
    }
  }
  return groups;
}

int64_t cpus_of(const Group& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (group.version2) {
    std::ifstream file(group.folder + "cpu.max");
    file.imbue(std::locale::classic());
    file >> quota >> period;
  } else {
    quota = number_in(group.folder + "cpu.cfs_quota_us").value_or(0);
    period = number_in(group.folder + "cpu.cfs_period_us").value_or(0);
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : kNoLimit;
}

int64_t free_bytes_of(const Group& group) {
  const auto limit_in = [&](const char* file, const char* key = "") {
    return number_in(group.folder + file, key).value_or(kNoLimit);
  };
  // Version 1 also tells the limit of the groups above, which a container does not see.
  const int64_t limit = group.version2
                            ? std::min(limit_in("memory.max"), limit_in("memory.high"))
                            : std::min(limit_in("memory.limit_in_bytes"),
                                       limit_in("memory.stat", "hierarchical_memory_limit"));
  if (limit == kNoLimit) return kNoLimit;
  const char* usage = group.version2 ? "memory.current" : "memory.usage_in_bytes";
  int64_t used = number_in(group.folder + usage).value_or(0);
  for (const std::string list : {"active_file", "inactive_file"}) {
    const std::string key = group.version2 ? list : "total_" + list;
    used -= number_in(group.folder + "memory.stat", key).value_or(0);
  }
  return limit - clamp(used, 0, limit);
}

int64_t tightest(const std::vector<Group>& groups, int64_t (*limit_of)(const Group&)) {
  int64_t least = kNoLimit;
  for (const Group& group : groups) least = std::min(least, limit_of(group));
  return least;
}

}  // namespace

int64_t cgroup_cpus(const std::string& root) { return tightest(groups_of(root, "cpu"), cpus_of); }

int64_t cgroup_free_bytes(const std::string& root) {
  return tightest(groups_of(root, "memory"), free_bytes_of);
}

}  // namespace engram
