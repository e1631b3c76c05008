#include <csignal>
#include <fstream>

#include "fixtures.hpp"

namespace engram {
namespace {

class Shared : public testing::Test {
 protected:
  std::unique_ptr<Placement> open(const TestTable& from, Progress progress = {}) {
    return place_table(from.stored, device, {.shared_name = name, .progress = progress});
  }

  /// A mark that only the users of the same memory can see.
  static uint8_t& first_byte(const Placement& table) {
    return *table.in_place(1)->blocks[0][kCodes].as<uint8_t>();
  }

  /// The system's segments that this process created.
  static int segments_of(pid_t creator) {
    std::ifstream list("/proc/sysvipc/shm");
    std::string word;
    std::string rest;
    int count = 0;
    while (list >> word >> word >> word >> word >> word && std::getline(list, rest)) {
      count += word == std::to_string(creator) ? 1 : 0;
    }
    return count;
  }

  TestTable source{kAffine, 1000, 96};
  TestDevice device;
  std::string name = fmt::format("a/name of {}", getpid());
};

TEST_F(Shared, ProcessesGetOneCopyWhichEndsWithItsLastUser) {
  auto table = open(source);
  EXPECT_EQ(wrong_rows(*table, device, random_ids(500, 1000)), 0);
  EXPECT_EQ(exit_code_of(start_child([&] {
              table.reset();
              const auto again = open(source);
              const bool right = wrong_rows(*again, device, random_ids(500, 1000)) == 0;
              first_byte(*again) = 0;
              return right ? 0 : 1;
            })),
            0);
  EXPECT_EQ(first_byte(*table), 0);
  if (access("/proc/sysvipc/shm", R_OK) == 0) {
    EXPECT_EQ(segments_of(getpid()), 1);
  }
  table.reset();
  EXPECT_EQ(segments_of(getpid()), 0);
  EXPECT_EQ(wrong_rows(*open(source), device, {0}), 0);
}

TEST_F(Shared, AWaiterTakesOverFromALoaderThatDiesHalfWay) {
  pid_t loader = start_child([&] {
    open(source, {[](void*, int64_t done, int64_t) { return done > 0 ? raise(SIGSTOP) : 0; }});
    return 0;
  });
  ASSERT_EQ(waitpid(loader, nullptr, WUNTRACED), loader);
  EXPECT_CONTAINS(error_of(ENGRAM_ERROR_INTERRUPTED,
                           [&] { open(source, {[](void*, int64_t, int64_t) { return 1; }}); }),
                  "interrupted");

  // The loader is reaped only afterwards, so its id stays its own.
  const auto kill_loader = [](void* user, int64_t, int64_t) {
    return kill(*static_cast<pid_t*>(user), SIGKILL);
  };
  const auto table = open(source, {kill_loader, &loader});
  EXPECT_EQ(exit_code_of(loader), -SIGKILL);
  EXPECT_EQ(wrong_rows(*table, device, random_ids(2000, 1000)), 0);
  EXPECT_EQ(segments_of(loader), 0);
}

TEST_F(Shared, ANameUsedAgainForAnotherTableOrShardGivesThoseRows) {
  const auto first = open(source);
  const TestTable other(kAffine, 1000, 96, 1);
  EXPECT_EQ(wrong_rows(*open(other), device, random_ids(500, 1000), 1), 0);
  const auto half = place_table(source.stored, device, {"host", 1, 2, 0, name});
  EXPECT_EQ(wrong_rows(*half, device, random_ids(500, 1000)), 0);
  EXPECT_EQ(wrong_rows(*first, device, random_ids(500, 1000)), 0);
}

}  // namespace
}  // namespace engram
