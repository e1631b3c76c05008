#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <atomic>
#include <numeric>
#include <set>
#include <thread>

#include "fixtures.hpp"
#include "mock_disk.hpp"
#include "table/missing_rows.hpp"

namespace engram {
namespace {

TableOptions on_disk(int64_t cache_bytes) {
  return {.placement = "disk", .cache_bytes = cache_bytes};
}

std::vector<int64_t> ids_from(int64_t first, int64_t count) {
  std::vector<int64_t> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

/// Makes one system call fail in this thread, as a container's profile does.
bool forbid(uint32_t call) {
  std::array<sock_filter, 4> filter = {{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                                        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
                                        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST(Disk, ReadsEachRowOfABatchOnce) {
  const TestTable source(kAffine, 1000, 96);
  TestDevice device;
  const auto table = place_table(source.stored, device, on_disk(-1));
  EXPECT_EQ(wrong_rows(*table, device, {5, 9, 5, -1, 5, 9, 700}), 0);
  const TableStats stats = table->stats();
  EXPECT_EQ(stats.rows, 6);
  EXPECT_EQ(stats.hits, 3);
  EXPECT_EQ(stats.bytes_read, 3 * 35);
  EXPECT_EQ(stats.cached_bytes, 0);
}

TEST(Disk, ThreadsFetchEachDistinctRowOnceByCopiesAndByReads) {
  const TestTable source(kAffine, 9000, 96);
  TestDevice device;
  for (const bool reads : {false, true}) {
    std::optional<MockDisk> disk;
    if (reads) disk.emplace();
    const auto table = place_table(source.stored, device, on_disk(-1));
    std::vector<int64_t> ids = random_ids(20'000, 9000);
    EXPECT_EQ(wrong_rows(TestGather(*table, device, 20'000).run(ids, 4), ids), 0);
    std::set distinct(ids.begin(), ids.end());
    std::erase_if(distinct, [](int64_t id) { return id < 0 || id >= 9000; });
    EXPECT_EQ(table->stats().bytes_read, 35 * std::ssize(distinct));
  }
}

TEST(Disk, HotRowsOutlastAScanOfFourTimesTheCacheAndThenMakeWay) {
  const TestTable source(kAffine, 20'000, 20'000);
  TestDevice device;
  const auto table = place_table(source.stored, device, on_disk(40'000));
  const auto hits_of = [&](const std::vector<int64_t>& ids) {
    const int64_t before = table->stats().hits;
    EXPECT_EQ(wrong_rows(*table, device, ids), 0);
    return table->stats().hits - before;
  };
  for (int i = 0; i < 4; ++i) EXPECT_EQ(hits_of(ids_from(0, 200)), i == 0 ? 0 : 200);
  EXPECT_EQ(hits_of(ids_from(200, 4600)), 0);
  EXPECT_EQ(hits_of(ids_from(0, 200)), 200);
  for (int64_t first = 4800; first < 20'000; first += 400) {
    for (int i = 0; i < 2; ++i) hits_of(ids_from(first, 400));
  }
  EXPECT_EQ(hits_of(ids_from(0, 200)), 0);
  EXPECT_EQ(table->stats().cached_bytes, 40'000 / (128 + 7 * 35) * 7 * 35);
}

TEST(Disk, WorksWhereIoUringAndCopiesFromAMappingAreForbidden) {
  const TestTable source(kAffine, 5000, 96);
  for (const uint32_t call : {SYS_io_uring_setup, SYS_io_uring_enter}) {
    const int code = exit_code_of(start_child([&] {
      if (!forbid(call) || !forbid(SYS_process_vm_writev)) return 77;
      TestDevice device;
      const auto table = place_table(source.stored, device, on_disk(-1));
      auto ids = random_ids(20'000, 5000);
      return wrong_rows(TestGather(*table, device, 20'000).run(ids, 1), ids) == 0 ? 0 : 1;
    }));
    if (code == 77) GTEST_SKIP() << "this kernel has no seccomp";
    EXPECT_EQ(code, 0);
  }
}

TEST(Disk, AFileCutShortIsAnErrorAlsoForTheRowsThatAreLeft) {
  for (const auto memory : {ENGRAM_MEMORY_HOST, ENGRAM_MEMORY_WEBGPU}) {
    const TestTable source(kFp8, 1000, 1000);
    TestDevice device(memory);
    const auto table = place_table(source.stored, device, on_disk(0));
    ASSERT_EQ(ftruncate(source.descriptor, 500 * 160 + 80), 0);
    for (const auto& ids : {ids_from(0, 1000), ids_from(500, 1), ids_from(0, 500)}) {
      EXPECT_CONTAINS(error_of(ENGRAM_ERROR_CHECKPOINT, [&] { wrong_rows(*table, device, ids); }),
                      "cut short");
    }
  }
}

TEST(Disk, AQueuedReadThatFailsFlagsItsOwnRowsAndIsReportedOnce) {
  const TestTable source(kFp8, 1000, 1000);
  TestDevice device(ENGRAM_MEMORY_CUDA);
  const auto table = place_table(source.stored, device, on_disk(0));
  ASSERT_EQ(wrong_rows(*table, device, {2}), 0);  // now in the cache
  ASSERT_EQ(ftruncate(source.descriptor, 1000), 0);
  TestGather gather(*table, device, 4);
  std::vector<int64_t> ids = {900, 2, 900, -1};
  const uint8_t* failed = gather.run(ids).failed.as<uint8_t>();
  EXPECT_EQ(std::vector(failed, failed + 4), (std::vector<uint8_t>{1, 0, 1, 0}));
  EXPECT_CONTAINS(error_of(ENGRAM_ERROR_CHECKPOINT, [&] { gather.faults.poll(); }), "cut short");
  EXPECT_NO_THROW(gather.faults.poll());

  ids = {2, 2, 2, 2};
  EXPECT_EQ(wrong_rows(gather.run(ids), ids), 0);
  EXPECT_EQ(std::vector(failed, failed + 4), std::vector<uint8_t>(4));
}

TEST(Disk, ServesThreadsThatFightOverASmallCacheAndChildrenForkedMeanwhile) {
  const TestTable source(kAffine, 2000, 96);
  TestDevice device;
  const auto table = place_table(source.stored, device, on_disk(5000));
  std::atomic<int64_t> wrong = 0;
  std::vector<std::jthread> threads(3);
  for (unsigned t = 0; t < threads.size(); ++t) {
    threads[t] = std::jthread([&, t] {
      for (unsigned i = 0; i < 20; ++i)
        wrong += wrong_rows(*table, device, random_ids(600, 2000, t + i));
    });
  }
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  threads.clear();  // a child could find the sanitizer's own allocator locked
#endif
  // Too few rows for a second thread, which ThreadSanitizer does not allow a child.
  const auto child = [&] { return wrong_rows(*table, device, ids_from(0, kFewestPieceRows)) != 0; };
  for (int i = 0; i < 3; ++i) EXPECT_EQ(exit_code_of(start_child(child)), 0);
  threads.clear();
  EXPECT_EQ(wrong, 0);
}

}  // namespace
}  // namespace engram
