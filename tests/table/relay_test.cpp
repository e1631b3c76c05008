// The host's side of a relay, against a stand-in for the kernel that keeps to the same protocol.
#include "table/relay.hpp"

#include <algorithm>

#include "fixtures.hpp"

namespace engram {
namespace {

class RelayDevice final : public TestDevice, public RelayKernels {
 public:
  RelayDevice() : TestDevice(ENGRAM_MEMORY_CUDA) {}

  /// The share of a request's chunks, from the front, that it waits for. It steals the others.
  double patience = 1;

  void relay(const RelayRequest& request, Queue /*queue*/) override {
    RelayMailbox& box = *request.mailbox;
    const uint64_t number = ++request.lock->requests;
    for (int32_t i = 0; i < request.count; ++i) {
      const int64_t id = request.ids[request.first + i];
      std::atomic_ref(box.rows[i]) =
          request.table.holds(id) ? id - request.table.first_row : RelayMailbox::kNotHeld;
    }
    std::atomic_ref(box.request) = number << RelayMailbox::kCountBits | request.count;
    const int32_t chunk_rows = RelayMailbox::chunk_rows(request.count);
    for (int32_t i = 0; i < request.count; ++i) {
      const int32_t chunk = i / chunk_rows;
      const std::atomic_ref flag(*box.flag_of(chunk));
      while (chunk * chunk_rows < patience * request.count && flag != number) sched_yield();
      const int64_t id = request.ids[request.first + i];
      if (!request.table.holds(id)) continue;
      const RowBytes row = flag == number ? request.staged.row(i) : request.table.row(id);
      copy_row(request.out, request.first + i, row);
    }
    std::atomic_ref(box.ended) = number;
  }
};

TableOptions second_half() {
  return {.placement = "host", .shard_rank = 1, .shard_count = 2, .threads = 4};
}

TEST(Relay, TheHostCanServeEveryRowAlsoOfMoreThanOneRequest) {
  const TestTable source(kAffine, 1000, 96);
  RelayDevice device;
  const auto table = place_table(source.stored, device, second_half());
  EXPECT_NE(table->in_place(16), nullptr);
  int64_t held = 0;
  for (const int64_t count : {1025, 9001, RelayMailbox::kMaxRows + 77}) {
    const std::vector<int64_t> ids = random_ids(count, 1000, count);
    EXPECT_EQ(wrong_rows(*table, device, ids), 0);
    held += std::ranges::count_if(ids, [](int64_t id) { return id >= 500 && id < 1000; });
  }
  EXPECT_EQ(table->stats().rows, held);
}

TEST(Relay, ThreadsThatAreLateForOneRequestDoNotSpoilTheNext) {
  const TestTable source(kFp8, 1000, 96);
  RelayDevice device;
  const auto table = place_table(source.stored, device, second_half());
  for (unsigned step = 0; step < 60; ++step) {
    device.patience = (step % 3) / 2.5;
    EXPECT_EQ(wrong_rows(*table, device, random_ids(1100 + 37 * step, 1000, step)), 0);
  }
}

TEST(Relay, AForkedChildCanFreeItsTable) {
  const TestTable source(kFp8, 1000, 96);
  RelayDevice device;
  auto table = place_table(source.stored, device, second_half());
  EXPECT_EQ(wrong_rows(*table, device, random_ids(2000, 1000)), 0);
  EXPECT_EQ(exit_code_of(start_child([&] {
              table.reset();
              return 0;
            })),
            0);
}

}  // namespace
}  // namespace engram
