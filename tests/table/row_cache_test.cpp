#include "table/row_cache.hpp"

#include <csignal>
#include <thread>

#include "fixtures.hpp"

namespace engram {
namespace {

std::atomic<bool> stopped;
std::atomic<bool> may_go_on;

TEST(RowCache, AChildTakesOverASetThatWasHalfWrittenAtTheFork) {
  constexpr RowFormat kFormat{Encoding::kFp8, 16};
  RowCache cache(kFormat, RowCache::useful_bytes(kFormat, 1));  // one set
  std::array<uint8_t, 16> row{1, 2, 3};
  std::array<uint8_t, 16> found{};
  const RowView to{.format = kFormat, .rows = 1, .strides = {16}, .blocks = {{{{found.data()}}}}};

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
  std::thread writer([&] { cache.insert(7, {{static_cast<uint8_t*>(page)}}); });
  while (!stopped) sched_yield();
  EXPECT_FALSE(cache.find(7, to, 0));

  const int code = exit_code_of(start_child([&] {
    if (cache.find(7, to, 0)) return 1;
    cache.insert(7, {{row.data()}});
    return cache.find(7, to, 0) && found == row && cache.cached_bytes() == 16 ? 0 : 2;
  }));
  EXPECT_EQ(code, 0);

  mprotect(page, 16, PROT_READ);
  may_go_on = true;
  writer.join();
  sigaction(SIGSEGV, &before, nullptr);
  munmap(page, 16);
  EXPECT_TRUE(cache.find(7, to, 0));
}

}  // namespace
}  // namespace engram
