#include "table/row_cache.hpp"

#include <csignal>
#include <thread>

#include "fixtures.hpp"

namespace engram {
namespace {

std::atomic<bool> stopped;
std::atomic<bool> may_go_on;

constexpr RowFormat kFormat{Encoding::kFp8, 16};

/// A cache of one set, used one row at a time.
class OneSet {
 public:
  void offer(int64_t id, void* from) {
    WantedRow wanted{id, 0};
    cache.offer({&wanted, 1}, view_of(from));
  }
  void offer(int64_t id) { offer(id, row.data()); }

  void advise(int64_t id) {
    WantedRow wanted{id, 0};
    cache.insert_pinned(cache.pin({&wanted, 1}), view_of(row.data()));
  }

  bool has(int64_t id) {
    WantedRow wanted{id, 0};
    return cache.copy_out({&wanted, 1}, view_of(found.data())).empty();
  }

  RowCache cache{kFormat, RowCache::useful_bytes(kFormat, 1)};
  std::array<uint8_t, 16> row{1, 2, 3};
  std::array<uint8_t, 16> found{};

 private:
  static RowView view_of(void* data) {
    RowView view;
    BlockLayout(kFormat, 1).describe(view, Address{data});
    return view;
  }
};

TEST(RowCache, AFullSetTakesARowAtItsSecondOffer) {
  OneSet set;
  for (int id = 0; id < 8; ++id) set.offer(id);
  EXPECT_TRUE(set.has(6));
  EXPECT_FALSE(set.has(7));
  set.offer(7);
  EXPECT_TRUE(set.has(7));
  EXPECT_FALSE(set.has(0));
  EXPECT_EQ(set.cache.cached_bytes(), 7 * 16);
}

TEST(RowCache, LaterAdviceDoesNotDisplaceEarlierUntilThatIsUsedOrAbandoned) {
  OneSet set;
  for (int id = 0; id < 20; ++id) set.advise(id);
  EXPECT_FALSE(set.has(7));
  EXPECT_TRUE(set.has(3));
  set.advise(20);
  EXPECT_FALSE(set.has(3));
  EXPECT_TRUE(set.has(20));
  for (int id = 100; id < 200; ++id) set.advise(id);
  for (int id = 0; id < 7; ++id) EXPECT_FALSE(set.has(id));
}

TEST(RowCache, AChildTakesOverASetThatWasHalfWrittenAtTheFork) {
  OneSet set;

  // The row of this insert cannot be read, so its thread stops in the handler, inside the lock.
  void* page = mmap(nullptr, 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  stopped = may_go_on = false;
  struct sigaction stop {};
  struct sigaction before {};
  stop.sa_handler = [](int) {
    stopped = true;
    while (!may_go_on) sched_yield();
  };
  sigaction(SIGSEGV, &stop, &before);
  std::thread writer([&] { set.offer(7, page); });
  while (!stopped) sched_yield();
  EXPECT_FALSE(set.has(7));

  const int code = exit_code_of(start_child([&] {
    if (set.has(7)) return 1;
    set.offer(7);
    return set.has(7) && set.found == set.row && set.cache.cached_bytes() == 16 ? 0 : 2;
  }));
  EXPECT_EQ(code, 0);

  mprotect(page, 16, PROT_READ);
  may_go_on = true;
  writer.join();
  sigaction(SIGSEGV, &before, nullptr);
  munmap(page, 16);
  EXPECT_TRUE(set.has(7));
}

}  // namespace
}  // namespace engram
