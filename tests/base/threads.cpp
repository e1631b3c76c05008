#include "base/threads.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

namespace engram {
namespace {

TEST(Threads, EveryTaskRunsOnceAndNoWorkerNumberIsShared) {
  for (const int threads : {1, 2, 5}) {
    for (const int64_t tasks : {0, 1, 3, 1000}) {
      std::vector<int> runs(tasks);
      std::vector<std::atomic<int>> users(threads);
      parallel_for(threads, tasks, [&](int64_t task, int worker) {
        EXPECT_EQ(++users.at(worker), 1);
        ++runs[task];
        --users[worker];
      });
      EXPECT_EQ(runs, std::vector<int>(tasks, 1));
    }
  }
}

TEST(Task, RunsBesideItsCallerAndThrowsAtTheJoin) {
  std::latch both(2);
  Task task;
  task.start(
      [](void* latch) {
        static_cast<std::latch*>(latch)->arrive_and_wait();
        throw std::runtime_error("from the body");
      },
      &both, 2);
  both.arrive_and_wait();
  EXPECT_THROW(task.join(), std::runtime_error);
}

TEST(Task, ManyMoreThanThreadsRunOnceOrNotAfterTheirCancel) {
  std::vector<Task> tasks(300);
  std::vector<int> runs(tasks.size());
  for (size_t i = 0; i < tasks.size(); ++i) {
    tasks[i].start([](void* count) { ++*static_cast<int*>(count); }, &runs[i], 2);
  }
  std::vector<int> expected(tasks.size(), 1);
  for (size_t i = tasks.size(); i-- > 0;) {
    if (i % 3 == 0) {
      tasks[i].cancel();
      expected[i] = runs[i];
    } else {
      EXPECT_TRUE(tasks[i].join());
    }
  }
  EXPECT_EQ(runs, expected);
}

TEST(Threads, TasksRunAtTheSameTime) {
  std::latch all_started(3);
  std::atomic<int> workers = 0;
  parallel_for(3, 3, [&](int64_t /*task*/, int worker) {
    all_started.arrive_and_wait();
    workers |= 1 << worker;
  });
  EXPECT_EQ(workers, 0b111);
}

// The pauses lie around the time after which a helper stops spinning.
TEST(Threads, HelpersComeWhetherTheySpinSleepOrAreFallingAsleep) {
  for (int pause = 0; pause < 400; pause += 4) {
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    const int threads = 2 + pause / 4 % 4;
    std::latch all_started(threads);
    std::atomic<int> workers = 0;
    parallel_for(threads, threads, [&](int64_t /*task*/, int worker) {
      all_started.arrive_and_wait();
      workers |= 1 << worker;
    });
    ASSERT_EQ(workers, (1 << threads) - 1);
  }
}

TEST(Threads, OneThreadIsTheCallers) {
  const auto caller = std::this_thread::get_id();
  parallel_for(1, 50, [&](int64_t, int) { EXPECT_EQ(std::this_thread::get_id(), caller); });
}

TEST(Threads, CallersAndNestedCallsShareThePool) {
  std::atomic<int64_t> total = 0;
  const auto count = [&](int64_t begin, int64_t end) { total += end - begin; };
  const auto call = [&] {
    parallel_for(3, 20, [&](int64_t, int) { parallel_ranges(2, 101, 7, count); });
  };
  {
    const std::jthread first(call);
    const std::jthread second(call);
    call();
  }
  EXPECT_EQ(total, 3 * 20 * 101);
}

TEST(Threads, AnExceptionReachesTheCaller) {
  const auto body = [](int64_t task, int /*worker*/) {
    if (task == 37) throw std::range_error("task 37");
  };
  EXPECT_THROW(parallel_for(3, 100, body), std::range_error);
}

}  // namespace
}  // namespace engram
