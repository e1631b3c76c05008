// The limits that Linux's control groups, of version 1 or 2, put on this process. Each is the
// tightest of its own group and all above that, and INT64_MAX where there is none. `root` stands
// for "/".
#pragma once

#include <cstdint>
#include <string>

namespace engram {

/// The CPU quota, rounded up to whole CPUs.
int64_t cgroup_cpus(const std::string& root = "");

/// The bytes that can be allocated before the process is throttled or killed. File cache counts as
/// free.
int64_t cgroup_free_bytes(const std::string& root = "");

}  // namespace engram
