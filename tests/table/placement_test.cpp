#include <algorithm>
#include <filesystem>
#include <fstream>

#include "fixtures.hpp"
#include "formats/read_plane.hpp"
#include "table/room.hpp"

namespace engram {
namespace {

TEST(Placement, EveryOneGivesEveryShardItsRowsOnEveryKindOfDevice) {
  const TestTable source(kAffine, 1000, 96);
  for (const auto memory : {ENGRAM_MEMORY_HOST, ENGRAM_MEMORY_CUDA, ENGRAM_MEMORY_WEBGPU}) {
    for (const char* placement : {"device", "host", "disk"}) {
      TestDevice device(memory);
      if (memory == ENGRAM_MEMORY_WEBGPU) device.max_buffer = 4096;
      int64_t next = 0;
      for (int rank = 0; rank < 3; ++rank) {
        SCOPED_TRACE(fmt::format("{} {} {}", int{memory}, placement, rank));
        const auto table = place_table(source.stored, device, {placement, rank, 3});
        EXPECT_STREQ(table->name(), placement);
        EXPECT_EQ(table->held().first, next);
        EXPECT_EQ(table->held().count, rank == 0 ? 334 : 333);
        next += table->held().count;
        EXPECT_EQ(wrong_rows(*table, device, random_ids(5, 1000)), 0);
        EXPECT_EQ(wrong_rows(*table, device, random_ids(9000, 1000)), 0);
      }
    }
  }
}

TEST(Placement, AShardMayBeEmpty) {
  const TestTable source(kAffine, 2, 1);
  TestDevice device(ENGRAM_MEMORY_CUDA);
  for (const char* placement : {"device", "host", "disk"}) {
    const auto table = place_table(source.stored, device, {placement, 2, 3});
    EXPECT_EQ(table->held().count, 0);
    EXPECT_EQ(wrong_rows(*table, device, {0, 1, 2}), 0);
  }
}

TEST(Placement, AHostTablePinsItsOwnSizeAndIsNeverOnTheGpu) {
  const TestTable source(kAffine, 1001, 96);
  TestDevice device(ENGRAM_MEMORY_CUDA);
  const auto table = place_table(source.stored, device, {.placement = "host", .threads = 8});
  EXPECT_EQ(device.mapped_bytes, 1001 * 35);
  EXPECT_EQ(device.allocations, 0);
  EXPECT_NE(table->in_place(16), nullptr);
}

TEST(Placement, AutoTakesAtMostAQuarterOfTheGpuAndDeviceIsRefusedWithTheSizes) {
  const TestTable source(kFp8, 1000, 1000);
  TestDevice device(ENGRAM_MEMORY_CUDA);
  device.free = 159'999;
  const std::string message =
      error_of(ENGRAM_ERROR_MEMORY, [&] { place_table(source.stored, device, {"device"}); });
  EXPECT_CONTAINS(message, "160000 bytes");
  EXPECT_CONTAINS(message, "159999 bytes");
  EXPECT_EQ(device.allocations, 0);
  device.free = 4 * 160'000 - 1;
  EXPECT_STREQ(place_table(source.stored, device, {})->name(), "host");
  device.free = 4 * 160'000;
  EXPECT_STREQ(place_table(source.stored, device, {})->name(), "device");
}

TEST(Placement, ABorrowedTableStaysWhereItIs) {
  const TestTable source(kAffine, 1000, 1000);
  const StoredMatrix owned = in_memory(source.stored);
  StoredMatrix borrowed = owned;
  for (Extent& extent : borrowed.shards[0]) extent.owner = nullptr;
  for (const Place place : {Place{}, Place{ENGRAM_MEMORY_CUDA}}) {
    borrowed.place = place;
    TestDevice device(ENGRAM_MEMORY_CUDA);
    const auto table = place_table(borrowed, device, {"auto", 1, 2});
    EXPECT_EQ(table->in_place(1)->row(500).plane[kScales], borrowed.row(500).plane[kScales]);
    EXPECT_EQ(device.allocations, 0);
    EXPECT_EQ(wrong_rows(*table, device, random_ids(9000, 1000)), 0);
    EXPECT_CONTAINS(error_of(ENGRAM_ERROR_VALUE, [&] { place_table(borrowed, device, {"disk"}); }),
                    "borrowed");
  }
}

TEST(Placement, ALoadOfManyPiecesReportsRisingProgressAndCanBeStopped) {
  const TestTable source(kFp8, 110'000, 30'000);
  for (const char* placement : {"device", "host"}) {
    TestDevice device(ENGRAM_MEMORY_CUDA);
    std::vector<int64_t> seen;
    TableOptions options{placement};
    options.progress = {[](void* user, int64_t done, int64_t /*total*/) {
                          static_cast<std::vector<int64_t>*>(user)->push_back(done);
                          return 0;
                        },
                        &seen};
    EXPECT_EQ(
        wrong_rows(*place_table(source.stored, device, options), device, random_ids(999, 110'000)),
        0);
    EXPECT_GT(seen.size(), 3U);
    EXPECT_TRUE(std::ranges::is_sorted(seen));
    EXPECT_EQ(seen.back(), 110'000 * 160);

    options.progress = {[](void*, int64_t done, int64_t /*total*/) { return done > 0 ? 1 : 0; }};
    EXPECT_CONTAINS(
        error_of(ENGRAM_ERROR_INTERRUPTED, [&] { place_table(source.stored, device, options); }),
        "interrupted");
  }
}

TEST(Gather, AQueuedOneReadsTheIdsOfEachReplay) {
  constexpr RowFormat kNvfp4{Encoding::kFp4Blocks, 32, 16, 0, DType::kE4M3};  // planes of 16 and 2
  for (const RowFormat& format : {kAffine, kNvfp4}) {
    const TestTable source(format, 1000, 96);
    TestDevice device(ENGRAM_MEMORY_CUDA);
    const auto table = place_table(source.stored, device, {"host"});
    std::vector<int64_t> ids(7001);
    TestGather gather(*table, device, std::ssize(ids));
    device.capturing = true;
    const RowSource rows = gather.run(ids);
    const int64_t allocations = device.allocations;
    for (unsigned step = 0; step < 2; ++step) {
      std::ranges::copy(random_ids(std::ssize(ids), 1000, step), ids.begin());
      device.replay();
      EXPECT_EQ(wrong_rows(rows, ids), 0);
    }
    EXPECT_EQ(device.allocations, allocations);
  }
}

TEST(Room, IsTheLeastThatTheMachineAndEachControlGroupLeave) {
  const std::filesystem::path root = testing::TempDir() + fmt::format("room-{}", getpid());
  const auto put = [&](const char* path, const char* text) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  put("proc/meminfo", "MemTotal: 900 kB\nMemFree: 1 kB\nMemAvailable:     500 kB\n");
  put("proc/self/mountinfo",
      "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
      "31 30 0:27 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  put("proc/self/cgroup", "0::/pod/box\n");
  put("sys/fs/cgroup/pod/box/memory.max", "max\n");
  EXPECT_EQ(available_host_bytes(root), 512'000);

  put("sys/fs/cgroup/pod/memory.max", "9000\n");
  put("sys/fs/cgroup/pod/memory.current", "8000\n");
  put("sys/fs/cgroup/pod/memory.stat", "anon 5000\ninactive_file 2000\nactive_file 700\n");
  EXPECT_EQ(available_host_bytes(root), 9000 - 8000 + 2700);

  put("proc/self/cgroup", "5:cpu:/pod\n4:memory:/docker/abc\n0::/\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n");
  put("sys/fs/cgroup/memory/memory.stat", "active_file 1\ntotal_active_file 100\n");
  EXPECT_EQ(available_host_bytes(root), 6000 - 1500 + 100);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace engram
