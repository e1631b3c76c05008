#include <algorithm>
#include <filesystem>
#include <fstream>

#include "fixtures.hpp"
#include "formats/read_plane.hpp"
#include "table/room.hpp"

namespace engram {
namespace {

TEST(Placement, EveryOneGivesEveryShareItsRowsOnEveryKindOfDevice) {
  const TestTable source(kAffine, 1000, 96);
  for (const auto memory : {ENGRAM_MEMORY_HOST, ENGRAM_MEMORY_CUDA, ENGRAM_MEMORY_WEBGPU}) {
    for (const char* placement : {"device", "host", "disk"}) {
      TestDevice device(memory);
      if (memory == ENGRAM_MEMORY_WEBGPU) device.max_buffer = 4096;
      int64_t next = 0;
      for (int rank = 0; rank < 3; ++rank) {
        SCOPED_TRACE(fmt::format("{} {} {}", int{memory}, placement, rank));
        const auto table = open_table(source.stored, device, {placement, rank, 3});
        EXPECT_STREQ(table->placement(), placement);
        EXPECT_EQ(table->first_row(), next);
        EXPECT_EQ(table->rows(), rank == 0 ? 334 : 333);
        next += table->rows();
        EXPECT_EQ(wrong_rows(*table, random_ids(5, 1000)), 0);
        EXPECT_EQ(wrong_rows(*table, random_ids(9000, 1000)), 0);
      }
    }
  }
}

TEST(Placement, AShareMayBeEmpty) {
  const TestTable source(kAffine, 2, 1);
  TestDevice device(ENGRAM_MEMORY_CUDA);
  for (const char* placement : {"device", "host", "disk"}) {
    const auto table = open_table(source.stored, device, {placement, 2, 3});
    EXPECT_EQ(table->rows(), 0);
    EXPECT_EQ(wrong_rows(*table, {0, 1, 2}), 0);
  }
}

TEST(Placement, AHostTablePinsItsOwnSizeAndIsNeverOnTheGpu) {
  const TestTable source(kAffine, 1001, 96);
  TestDevice device(ENGRAM_MEMORY_CUDA);
  const auto table = open_table(source.stored, device, {.placement = "host", .threads = 8});
  EXPECT_EQ(device.mapped_bytes, 1001 * 35);
  EXPECT_EQ(device.allocations, 0);
  EXPECT_NE(table->in_place(16), nullptr);
  EXPECT_EQ(table->in_place(int64_t{8192} * 16), nullptr);
}

TEST(Placement, AutoLeavesRoomOnTheGpuAndDeviceIsRefusedWithTheSizes) {
  const TestTable source(kFp8, 1000, 1000);
  TestDevice device(ENGRAM_MEMORY_CUDA);
  device.free = 159'999;
  const std::string message =
      error_of(ENGRAM_ERROR_MEMORY, [&] { open_table(source.stored, device, {"device"}); });
  EXPECT_CONTAINS(message, "160000 bytes");
  EXPECT_CONTAINS(message, "159999 bytes");
  EXPECT_EQ(device.allocations, 0);
  device.free = 170'000;
  EXPECT_STREQ(open_table(source.stored, device, {})->placement(), "host");
  device.free = 200'000;
  EXPECT_STREQ(open_table(source.stored, device, {})->placement(), "device");
}

TEST(Placement, ABorrowedTableStaysWhereItIs) {
  const TestTable source(kAffine, 1000, 1000);
  const StoredMatrix owned = in_memory(source.stored);
  StoredMatrix borrowed = owned;
  for (Extent& extent : borrowed.shards[0]) extent.owner = nullptr;
  for (const Place place : {Place{}, Place{ENGRAM_MEMORY_CUDA}}) {
    borrowed.place = place;
    TestDevice device(ENGRAM_MEMORY_CUDA);
    const auto table = open_table(borrowed, device, {"auto", 1, 2});
    EXPECT_EQ(table->in_place(1)->row(500).plane[kScales], borrowed.row(500).plane[kScales]);
    EXPECT_EQ(device.allocations, 0);
    EXPECT_EQ(wrong_rows(*table, random_ids(9000, 1000)), 0);
    EXPECT_CONTAINS(error_of(ENGRAM_ERROR_VALUE, [&] { open_table(borrowed, device, {"disk"}); }),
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
    EXPECT_EQ(wrong_rows(*open_table(source.stored, device, options), random_ids(999, 110'000)), 0);
    EXPECT_GT(seen.size(), 3U);
    EXPECT_TRUE(std::ranges::is_sorted(seen));
    EXPECT_EQ(seen.back(), 110'000 * 160);

    options.progress = {[](void*, int64_t done, int64_t /*total*/) { return done > 0 ? 1 : 0; }};
    EXPECT_CONTAINS(
        error_of(ENGRAM_ERROR_INTERRUPTED, [&] { open_table(source.stored, device, options); }),
        "interrupted");
  }
}

TEST(Gatherer, AQueuedGatherKeepsItsCountAndReadsTheIdsOfEachReplay) {
  const TestTable source(kAffine, 1000, 96);
  TestDevice device(ENGRAM_MEMORY_CUDA);
  const auto table = open_table(source.stored, device, {"host"});
  const auto gatherer = table->new_gatherer();
  gatherer->reserve(700);
  const int64_t allocations = device.allocations;

  std::vector<int64_t> ids(700);
  device.capturing = true;
  const RowView view = *gatherer->gather(as_array(ids), 700, {}).view;
  device.capturing = false;
  for (unsigned step = 0; step < 3; ++step) {
    std::vector<int32_t> few = {7, 999, 3};
    EXPECT_EQ(wrong_rows(*table, gatherer->gather({{few.data()}, 4}, 3, {}), {7, 999, 3}), 0);
    std::ranges::copy(random_ids(700, 1000, step), ids.begin());
    device.replay();
    EXPECT_EQ(wrong_rows(*table, {.view = &view, .gathered = true}, ids), 0);
  }
  EXPECT_EQ(device.allocations, allocations);
}

TEST(Gatherer, ThreadsGatherPlanesOfWholeVectorsAndOfOddSizes) {
  constexpr RowFormat kNvfp4{Encoding::kFp4Blocks, 32, 16, 0, DType::kE4M3};  // planes of 16 and 2
  const TestTable source(kNvfp4, 1000, 96);
  TestDevice device(ENGRAM_MEMORY_CUDA);
  const auto table = open_table(source.stored, device, {"host"});
  const auto gatherer = table->new_gatherer();
  std::vector<int64_t> ids(7001);
  device.capturing = true;
  const RowRequest request = gatherer->gather(as_array(ids), std::ssize(ids), {.threads = 2});
  for (unsigned step = 0; step < 2; ++step) {
    std::ranges::copy(random_ids(std::ssize(ids), 1000, step), ids.begin());
    device.replay();
    EXPECT_EQ(wrong_rows(*table, request, ids), 0);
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
