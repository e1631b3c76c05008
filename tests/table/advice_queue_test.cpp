#include "table/advice_queue.hpp"

#include <latch>
#include <numeric>

#include "fixtures.hpp"

namespace engram {
namespace {

constexpr HeldRows kHeld{0, 1 << 30, 1 << 30};

void push(AdviceQueue& queue, int64_t first, int64_t count) {
  std::vector<int64_t> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  queue.push(as_array(ids), count, kHeld);
}

void settle(const AdviceQueue& queue) {
  while (queue.pending() > 0) std::this_thread::yield();
}

TEST(AdviceQueue, AFullOneKeepsTheOldestIdsInOrderAndTakesMoreLater) {
  int64_t next = 0;
  AdviceQueue queue([&](std::span<const int64_t> ids) {
    for (const int64_t id : ids) next += id == next ? 1 : 0;
    return 0;
  });
  int64_t kept = 0;
  {
    const AdviceQueue::Pause pause(queue);
    push(queue, -5, 5 + AdviceQueue::kCapacity + 77);
    kept = queue.pending();
    EXPECT_GT(kept, AdviceQueue::kCapacity * 99 / 100);
    EXPECT_EQ(kept + queue.dropped(), AdviceQueue::kCapacity + 77);
  }
  settle(queue);
  EXPECT_EQ(next, kept);
  push(queue, kept, 3);
  settle(queue);
  EXPECT_EQ(next, kept + 3);
}

TEST(AdviceQueue, SingleIdsAreChargedForTheMemoryAroundThem) {
  AdviceQueue queue([](std::span<const int64_t> /*ids*/) { return 0; });
  const AdviceQueue::Pause pause(queue);
  for (int i = 0; i < 130'000; ++i) push(queue, i, 1);
  EXPECT_LE(queue.pending() * 64, 8 << 20);
  EXPECT_GT(queue.dropped(), 0);
}

TEST(AdviceQueue, LosesNothingAmongThreadsWhileItsOwnComesAndGoes) {
  std::atomic<int64_t> read = 0;
  AdviceQueue queue([&](std::span<const int64_t> ids) {
    if (ids[0] == 7) throw std::bad_alloc();
    read += std::ssize(ids);
    return 0;
  });
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 100; ++i) {
        push(queue, i, 5);
        if (i % 2 == 0) settle(queue);
      }
    });
  }
  threads.clear();
  settle(queue);
  EXPECT_EQ(queue.dropped(), 3 * 5);
  EXPECT_EQ(read, 3 * 99 * 5);
}

TEST(AdviceQueue, AForkedChildStartsEmptyAndUnpaused) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer allows a child no threads";
#endif
  std::latch reading(1);
  std::latch may_go_on(1);
  std::atomic<int64_t> last = 0;
  auto queue = std::make_unique<AdviceQueue>([&](std::span<const int64_t> ids) {
    if (ids[0] == 0) {
      reading.count_down();
      may_go_on.wait();
    }
    last = ids.back();
    return 0;
  });
  push(*queue, 0, 5000);
  reading.wait();
  {
    const AdviceQueue::Pause pause(*queue);
    for (const bool advises : {false, true}) {
      const auto child = [&] {
        if (queue->pending() != 0) return 1;
        if (advises) push(*queue, 9000, 1);
        settle(*queue);
        queue.reset();
        return last == (advises ? 9000 : 0) ? 0 : 2;
      };
      EXPECT_EQ(exit_code_of(start_child(child)), 0);
    }
  }
  may_go_on.count_down();
  settle(*queue);
  EXPECT_EQ(last, 4999);
}

}  // namespace
}  // namespace engram
