#include <gtest/gtest.h>

#include <random>

#include "backends/reference/reference.hpp"
#include "device/lease.hpp"

namespace engram {
namespace {

constexpr int64_t kMega = 1 << 20;

/// Where a call of this size finds its scratch. It holds the workspace as long as it lives.
struct TestCall {
  TestCall(Context& context, int64_t bytes)
      : lease(context, {}, [&](Scratch& scratch) { at = scratch.device(bytes).as<uint8_t>(); }) {}

  uint8_t* at = nullptr;
  Lease lease;
};

TEST(Pool, ACallGetsTheSmallestWorkspaceThatFits) {
  Context context(make_reference_backend(), 1);
  uint8_t* large = nullptr;
  uint8_t* small = nullptr;
  {
    const TestCall first(context, 8 * kMega);
    const TestCall second(context, 1000);
    std::tie(large, small) = std::pair(first.at, second.at);
  }
  EXPECT_NE(large, small);
  EXPECT_EQ(TestCall(context, 900).at, small);
  EXPECT_EQ(TestCall(context, 5 * kMega).at, large);
}

TEST(Pool, ALargeWorkspaceEndsWhenCallsHaveLongBeenSmallUnlessItWasReserved) {
  for (const bool reserved : {false, true}) {
    const auto backend = make_reference_backend();
    WorkspacePool pool(*backend);
    const auto capacity_for = [&](int64_t bytes) {
      WorkspacePool::Taken taken = pool.take(bytes, nullptr);
      const int64_t capacity = taken.front().workspace.capacity;
      pool.give_back(std::move(taken), bytes);
      return capacity;
    };
    if (reserved) pool.reserve(64 * kMega, [](Workspace&) {});
    EXPECT_GE(capacity_for(64 * kMega), 64 * kMega);
    for (int call = 0; call < 10'000; ++call) capacity_for(1000);
    EXPECT_EQ(capacity_for(2 * kMega) >= 64 * kMega, reserved);
  }
}

TEST(Scratch, ArraysAreAlignedAndApartAndACopyFindsThemAgain) {
  const auto backend = make_reference_backend();
  Arenas arenas(*backend);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<int64_t> sizes(200);
  for (int64_t& size : sizes) size = 1 + static_cast<int64_t>(random() % (1U << (random() % 20)));

  Scratch first({}, &arenas);
  Scratch again = first;
  std::vector<uint8_t*> arrays;
  for (const int64_t size : sizes) {
    arrays.push_back(first.device(size).as<uint8_t>());
    std::fill_n(arrays.back(), size, static_cast<uint8_t>(arrays.size()));
  }
  const int64_t allocated = arenas.device.allocated_bytes();
  for (size_t i = 0; i < sizes.size(); ++i) {
    EXPECT_EQ(again.device(sizes[i]).as<uint8_t>(), arrays[i]);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(arrays[i]) % kScratchAlignment, 0U);
    EXPECT_EQ(std::count(arrays[i], arrays[i] + sizes[i], static_cast<uint8_t>(i + 1)), sizes[i]);
  }
  EXPECT_EQ(arenas.device.allocated_bytes(), allocated);
}

}  // namespace
}  // namespace engram
