// The files' contents follow the kernel's cgroup-v1 and cgroup-v2 manuals.
#include "base/control_groups.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace engram {
namespace {

class ControlGroups : public testing::Test {
 protected:
  ~ControlGroups() override { std::filesystem::remove_all(root); }

  void put(const std::string& path, const char* text) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }

  const std::filesystem::path root = testing::TempDir() + "groups-" + std::to_string(getpid());
};

TEST_F(ControlGroups, WithoutAnyThereIsNoLimit) {
  EXPECT_EQ(cgroup_cpus(root), INT64_MAX);
  EXPECT_EQ(cgroup_free_bytes(root), INT64_MAX);
}

TEST_F(ControlGroups, Version2TakesTheTightestOfNestedGroups) {
  put("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  put("proc/self/cgroup", "0::/slurm/job/step\n");
  put("sys/fs/cgroup/slurm/job/step/cpu.max", "max 100000\n");
  put("sys/fs/cgroup/slurm/other/cpu.max", "100000 100000\n");
  EXPECT_EQ(cgroup_cpus(root), INT64_MAX);
  put("sys/fs/cgroup/slurm/cpu.max", "800000 100000\n");
  EXPECT_EQ(cgroup_cpus(root), 8);
  put("sys/fs/cgroup/slurm/job/cpu.max", "125000 50000\n");
  EXPECT_EQ(cgroup_cpus(root), 3);

  put("sys/fs/cgroup/slurm/job/memory.max", "max\n");
  put("sys/fs/cgroup/slurm/job/memory.high", "7000\n");
  put("sys/fs/cgroup/slurm/job/memory.current", "3000\n");
  put("sys/fs/cgroup/slurm/job/memory.stat", "anon 2500\ninactive_file 400\nactive_file 100\n");
  EXPECT_EQ(cgroup_free_bytes(root), 7000 - 2500);
  put("sys/fs/cgroup/slurm/job/memory.max", "6000\n");
  EXPECT_EQ(cgroup_free_bytes(root), 6000 - 2500);
  put("sys/fs/cgroup/slurm/job/memory.high", "2000\n");  // a group may be above this one
  EXPECT_EQ(cgroup_free_bytes(root), 0);
}

TEST_F(ControlGroups, AContainerWithANamespaceHasItsGroupAtTheTop) {
  put("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup ro - cgroup2 cgroup rw\n");
  put("proc/self/cgroup", "0::/\n");
  put("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(cgroup_cpus(root), 1);
}

TEST_F(ControlGroups, Version1IsFoundWhereverItsPartOfTheHierarchyIsMounted) {
  put("proc/self/mountinfo",
      "31 30 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
      "32 30 0:28 /lxc\\134x2d1 /cg/my\\040cpu rw master:9 - cgroup cgroup rw,cpu,cpuacct\n"
      "33 30 0:28 /lxc /cg/other rw - cgroup cgroup rw,cpu,cpuacct\n"
      "34 30 0:29 /box /cg/memory rw - cgroup cgroup rw,memory\n");
  put("proc/self/cgroup", "5:cpuset:/\n4:memory:/box\n3:cpu,cpuacct:/lxc\\x2d1/server\n0::/\n");
  for (const std::string group : {"cpuset", "other", "my cpu", "my cpu/server"}) {
    put("cg/" + group + "/cpu.cfs_quota_us", group.starts_with("my") ? "-1\n" : "100000\n");
    put("cg/" + group + "/cpu.cfs_period_us", "100000\n");
  }
  EXPECT_EQ(cgroup_cpus(root), INT64_MAX);
  put("cg/my cpu/cpu.cfs_quota_us", "600000\n");
  EXPECT_EQ(cgroup_cpus(root), 6);
  put("cg/my cpu/server/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(cgroup_cpus(root), 4);

  put("cg/memory/memory.limit_in_bytes", "9223372036854771712\n");
  put("cg/memory/memory.usage_in_bytes", "1500\n");
  put("cg/memory/memory.stat", "hierarchical_memory_limit 6000\ntotal_inactive_file 100\n");
  EXPECT_EQ(cgroup_free_bytes(root), 6000 - 1400);
}

}  // namespace
}  // namespace engram
