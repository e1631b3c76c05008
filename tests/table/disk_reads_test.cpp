// What a table on disk asks of the disk, and what it makes of the answers.
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <latch>
#include <set>
#include <thread>

#include "fixtures.hpp"
#include "mock_disk.hpp"
#include "table/batch_reader.hpp"

namespace engram {
namespace {

constexpr int64_t kPage = 4096;

TableOptions on_disk(int64_t cache_bytes) {
  return {.placement = "disk", .cache_bytes = cache_bytes};
}

void advise(Placement& table, std::vector<int64_t> ids) {
  table.advise(as_array(ids), std::ssize(ids));
}

TableStats settled(const Placement& table) {
  while (table.stats().advice_pending > 0) std::this_thread::yield();
  return table.stats();
}

int mappings_of_test_tables() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    count += line.find("memfd:table") != std::string::npos ? 1 : 0;
  }
  return count;
}

TEST(DiskReads, ACallReadsExactlyThePagesOfItsRowsAndEachOnce) {
  const TestTable source(kFp8, 10'000, 10'000);
  TestDevice device;
  for (const int64_t count : {1, 40, 400, 4000}) {
    const MockDisk disk;
    const auto table = place_table(source.stored, device, on_disk(-1));
    std::vector<int64_t> ids = random_ids(count, 10'000, count);
    ids[0] = 25;  // bytes 4001 to 4160
    EXPECT_EQ(wrong_rows(TestGather(*table, device, count).run(ids, 1), ids), 0);

    std::set<int64_t> wanted;
    for (const int64_t id : ids) {
      if (id >= 0 && id < 10'000) wanted.insert({(1 + 160 * id) / kPage, 160 * (id + 1) / kPage});
    }
    std::vector<int64_t> pages;
    for (const auto [offset, bytes] : disk.reads()) {
      for (int64_t page = offset / kPage; page * kPage < offset + bytes; ++page) {
        pages.push_back(page);
      }
    }
    EXPECT_EQ(pages, std::vector(wanted.begin(), wanted.end()));
    EXPECT_LE(std::ssize(disk.reads()), count);
  }
}

TEST(DiskReads, PlanesThatLieSideBySideComeInOneRead) {
  const TestTable source(kFp8, 1000, 1000);
  const File* file = source.stored.shards[0][kCodes].file.get();
  const MockDisk disk;
  std::array<uint8_t, 160> codes{};
  std::array<uint8_t, 160> scales{};
  // The page ends between the two.
  const int64_t row = 1 + 25 * 160;
  std::array<FileRead, 2> reads = {
      {{file, kPage, row + 160 - kPage, scales.data()}, {file, row, kPage - row, codes.data()}}};
  EXPECT_EQ(BatchReader().read(reads), nullptr);
  EXPECT_EQ(disk.reads().size(), 1);
  EXPECT_EQ(codes[3], byte_of(25, 0, 3));
  EXPECT_EQ(scales[3], byte_of(25, 0, kPage - row + 3));
}

TEST(DiskReads, ShortAndInterruptedReadsAreContinued) {
  const TestTable source(kAffine, 3000, 96);
  std::atomic<uint64_t> turn = 0;
  const MockDisk disk([&](const MockDisk::Read& read) -> int64_t {
    const uint64_t random = ++turn * 0x9E3779B97F4A7C15 >> 40;
    return random % 4 == 0 ? -EINTR : 1 + static_cast<int64_t>(random / 4) % read.bytes;
  });
  TestDevice device;
  const auto table = place_table(source.stored, device, on_disk(20'000));
  for (unsigned seed = 0; seed < 3; ++seed) {
    advise(*table, random_ids(500, 3000, seed + 1));
    EXPECT_EQ(wrong_rows(*table, device, random_ids(1000, 3000, seed)), 0);
  }
  EXPECT_EQ(settled(*table).advice_dropped, 0);
}

TEST(DiskReads, ABadSpotFailsOnlyItsOwnRowAndIsNotRemembered) {
  const TestTable source(kFp8, 1000, 1000);
  constexpr int64_t kBadByte = 1 + 160 * 700 + 99;
  // An error, and the end of a file whose size says otherwise.
  for (const auto& [answer, message] : {std::pair(-EIO, "Input/output error"), {0, "cut short"}}) {
    std::atomic<bool> broken = true;
    const MockDisk disk([&](const MockDisk::Read& read) -> int64_t {
      const bool meets = read.offset <= kBadByte && kBadByte < read.offset + read.bytes;
      return broken && meets ? answer : read.bytes;
    });
    TestDevice device(ENGRAM_MEMORY_CUDA);
    const auto table = place_table(source.stored, device, on_disk(0));
    advise(*table, {699, 700, 701});
    EXPECT_EQ(settled(*table).advice_dropped, 1);
    EXPECT_EQ(table->stats().advice_read, 2);

    std::vector<int64_t> ids = random_ids(3000, 1000);
    ids.front() = ids.back() = 700;
    TestGather gather(*table, device, 3000);
    const RowSource rows = gather.run(ids);
    for (int64_t i = 0; i < 3000; ++i) {
      EXPECT_EQ(rows.failed.as<uint8_t>()[i], ids[i] == 700 ? 1 : 0);
    }
    EXPECT_LE(wrong_rows(rows, ids), std::ranges::count(ids, 700));
    EXPECT_CONTAINS(error_of(ENGRAM_ERROR_CHECKPOINT, [&] { gather.faults.poll(); }), message);
    broken = false;
    EXPECT_EQ(wrong_rows(gather.run(ids), ids), 0);
  }
}

TEST(DiskReads, AdvisedRowsNeedNoReadThoughOthersHaveTurnedTheCacheOver) {
  const TestTable source(kAffine, 20'000, 96);
  const MockDisk disk;
  TestDevice device;
  const auto table = place_table(source.stored, device, on_disk(100'000));  // 1,876 rows
  const auto churn = [&](unsigned seed) {
    for (int i = 0; i < 2; ++i) wrong_rows(*table, device, random_ids(2000, 15'000, seed));
  };
  churn(1);
  std::vector<int64_t> prompt = random_ids(200, 4000, 2);
  for (int64_t& id : prompt) id += 15'500;
  advise(*table, prompt);
  settled(*table);
  churn(3);
  const size_t reads = disk.reads().size();
  EXPECT_EQ(wrong_rows(*table, device, prompt), 0);
  EXPECT_EQ(disk.reads().size(), reads);
}

TEST(DiskReads, AdviceWaitsWhileALookupReads) {
  const TestTable source(kFp8, 1000, 1000);
  std::latch reading(1);
  std::latch may_go_on(1);
  const MockDisk disk([&](const MockDisk::Read& read) {
    if (read.offset == 1) {
      reading.count_down();
      may_go_on.wait();
    }
    return read.bytes;
  });
  TestDevice device;
  const auto table = place_table(source.stored, device, on_disk(0));
  std::jthread lookup([&] { EXPECT_EQ(wrong_rows(*table, device, {0}), 0); });
  reading.wait();
  advise(*table, {500});
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_EQ(disk.reads().size(), 1);
  may_go_on.count_down();
  EXPECT_EQ(settled(*table).advice_read, 1);
}

TEST(DiskReads, ALookupDoesNotWaitForAdviceThatIsStuckAndFull) {
  const TestTable source(kFp8, 1000, 1000);
  std::latch may_go_on(1);
  const MockDisk disk([&](const MockDisk::Read& read) {
    if (read.offset == 1) may_go_on.wait();
    return read.bytes;
  });
  TestDevice device;
  const auto table = place_table(source.stored, device, on_disk(0));
  advise(*table, std::vector<int64_t>(1'100'000));
  EXPECT_EQ(wrong_rows(*table, device, {500, 900}), 0);
  const TableStats stats = table->stats();
  EXPECT_LE(stats.advice_pending, 1 << 20);
  EXPECT_GT(stats.advice_pending, 1'000'000);
  EXPECT_EQ(stats.advice_pending + stats.advice_dropped, 1'100'000);
  may_go_on.count_down();
}

TEST(DiskReads, RowsInThePageCacheAreCopiedWithoutReads) {
  const TestTable source(kAffine, 5000, 96);
  MockDisk disk;
  disk.has_page_cache = true;
  TestDevice device;
  const auto table = place_table(source.stored, device, on_disk(-1));
  // A thread's first slow copy is charged with any page that the thread has ever waited for.
  bool read_nothing = false;
  for (unsigned seed = 0; seed < 100 && !read_nothing; ++seed) {
    const size_t before = disk.reads().size();
    EXPECT_EQ(wrong_rows(*table, device, random_ids(3000, 5000, seed)), 0);
    read_nothing = disk.reads().size() == before;
  }
  EXPECT_TRUE(read_nothing);
}

TEST(DiskReads, AFileIsMappedForALongJobUnlessTheAddressSpaceIsLimited) {
  const TestTable source(kFp8, 1000, 1000);
  TestDevice device;
  const auto mappings_after = [&](int calls) {
    const auto table = place_table(source.stored, device, on_disk(-1));
    for (int i = 0; i < calls; ++i) EXPECT_EQ(wrong_rows(*table, device, random_ids(500, 1000)), 0);
    return mappings_of_test_tables();
  };
  EXPECT_EQ(mappings_after(20), 1);
  EXPECT_EQ(mappings_after(1), 0);
  rlimit before{};
  getrlimit(RLIMIT_AS, &before);
  const rlimit limit{rlim_t{1} << 60, before.rlim_max};
  setrlimit(RLIMIT_AS, &limit);
  EXPECT_EQ(mappings_after(20), 0);
  setrlimit(RLIMIT_AS, &before);
}

TEST(DiskReads, AFileThatChangesUnderBusyThreadsGivesItsOldRowsOrAnError) {
  for (int round = 0; round < 8; ++round) {
    const TestTable source(kFp8, 2000, 96);
    // So that a write gives another modification time, also on a coarse clock.
    std::this_thread::sleep_for(std::chrono::milliseconds(round % 2 * 20));
    TestDevice device;
    const auto table = place_table(source.stored, device, on_disk(50'000));
    std::latch warm(2);
    std::vector<std::jthread> threads(2);
    for (unsigned t = 0; t < 2; ++t) {
      threads[t] = std::jthread([&, t] {
        const auto look_up = [&] {
          for (unsigned i = 0;; ++i) {
            EXPECT_EQ(wrong_rows(*table, device, random_ids(300, 2000, 2 * i + t)), 0);
            if (i == 12) warm.count_down();
          }
        };
        EXPECT_CONTAINS(error_of(ENGRAM_ERROR_CHECKPOINT, look_up), "the file was");
      });
    }
    warm.wait();
    if (round % 2 == 0) {
      EXPECT_EQ(ftruncate(source.descriptor, int64_t{40'000} * round + 5), 0);
    } else {
      const std::vector<uint8_t> zeros(300'000);
      EXPECT_EQ(pwrite(source.descriptor, zeros.data(), zeros.size(), 0), 300'000);
    }
  }
}

}  // namespace
}  // namespace engram
