#include "table/row_cache.hpp"

#include <sched.h>

#include <memory>
#include <utility>

#include "base/fork.hpp"
#include "table/layout.hpp"

namespace engram {
namespace {

constexpr int kWays = 7;
constexpr int64_t kSetBytes = 64;

}  // namespace

/// One cache line. A new row replaces the least used one, so a long prompt of rows that never come
/// again churns only rows of its own kind. Counts fade, so that what was hot once can leave.
struct alignas(kSetBytes) RowCache::Set {
  static constexpr uint64_t kMostUses = 3;
  static constexpr int kInsertsToFade = 32;

  std::atomic<uint32_t> holder = 0;  // 0, or 1 + the fork_generation() of the thread that has it
  uint8_t hand = 0;
  uint8_t inserts = 0;
  std::array<uint64_t, kWays> entries{};  // 0, or 4 * (id + 1) + uses

  static uint64_t entry_for(int64_t id) { return static_cast<uint64_t>(id + 1) << 2; }
  uint64_t uses(int way) const { return entries[way] & kMostUses; }

  int way_of(int64_t id) const {
    for (int way = 0; way < kWays; ++way) {
      if (entries[way] - uses(way) == entry_for(id)) return way;
    }
    return -1;
  }

  /// Among equals the hand goes round, so empty ways fill first and then the oldest goes.
  int next_victim() {
    if (++inserts % kInsertsToFade == 0) {
      for (int way = 0; way < kWays; ++way) entries[way] -= uses(way) > 0 ? 1 : 0;
    }
    int victim = hand;
    for (int step = 1; step < kWays; ++step) {
      const int way = (hand + step) % kWays;
      if (uses(way) < uses(victim)) victim = way;
    }
    hand = (victim + 1) % kWays;
    return victim;
  }
};

/// Holds a set, unless that stays busy for long.
class RowCache::Lock {
 public:
  Lock(const RowCache& cache, Set& set) {
    constexpr int kTries = 100;
    const uint32_t self = fork_generation() + 1;
    for (int i = 0; i < kTries; ++i) {
      const uint32_t holder = set.holder.exchange(self, std::memory_order_acquire);
      if (holder == self) {
        sched_yield();
        continue;
      }
      set_ = &set;
      if (holder == 0) return;
      // The holder stayed behind in the parent process, maybe in the middle of writing a row.
      for (uint64_t& entry : set.entries) cache.filled_ -= std::exchange(entry, 0) != 0 ? 1 : 0;
      return;
    }
  }
  ~Lock() {
    if (set_ != nullptr) set_->holder.store(0, std::memory_order_release);
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  explicit operator bool() const { return set_ != nullptr; }

 private:
  Set* set_ = nullptr;
};

RowCache::RowCache(const RowFormat& format, int64_t bytes)
    : set_count_(std::max<int64_t>(0, bytes - kPlanes * BlockLayout::kAlignment) /
                 (kSetBytes + kWays * row_bytes(format))),
      sets_(allocate_host(set_count_ * kSetBytes)) {
  static_assert(sizeof(Set) == kSetBytes);
  std::uninitialized_default_construct_n(static_cast<Set*>(sets_.get()), set_count_);
  const BlockLayout layout(format, set_count_ * kWays);
  storage_ = allocate_host(layout.bytes());
  layout.describe(rows_, address_of(storage_));
}

// Sets fill unevenly. At a quarter full on average, few overflow.
int64_t RowCache::useful_bytes(const RowFormat& format, int64_t rows) {
  return (4 * rows / kWays + 1) * (kSetBytes + kWays * row_bytes(format)) +
         kPlanes * BlockLayout::kAlignment;
}

RowCache::Set& RowCache::set(int64_t index) const { return static_cast<Set*>(sets_.get())[index]; }

void RowCache::prefetch_index(int64_t id) const {
  if (set_count_ > 0) __builtin_prefetch(&set(set_of(id)), 1);
}

void RowCache::prefetch_contents(int64_t id) const {
  if (set_count_ == 0) return;
  const int64_t at = set_of(id);
  const Lock lock(*this, set(at));
  if (const int way = lock ? set(at).way_of(id) : -1; way >= 0) {
    prefetch_row(rows_, way * set_count_ + at);
  }
}

bool RowCache::find(int64_t id, const RowView& to, int64_t index) {
  if (set_count_ == 0) return false;
  const int64_t at = set_of(id);
  const Lock lock(*this, set(at));
  const int way = lock ? set(at).way_of(id) : -1;
  if (way < 0) return false;
  if (set(at).uses(way) < Set::kMostUses) ++set(at).entries[way];
  copy_row(to, index, rows_.row(way * set_count_ + at));
  return true;
}

void RowCache::insert(int64_t id, const RowBytes& row) {
  if (set_count_ == 0) return;
  const int64_t at = set_of(id);
  const Lock lock(*this, set(at));
  if (!lock || set(at).way_of(id) >= 0) return;
  const int way = set(at).next_victim();
  if (set(at).entries[way] == 0) filled_.fetch_add(1, std::memory_order_relaxed);
  set(at).entries[way] = Set::entry_for(id);
  copy_row(rows_, way * set_count_ + at, row);
}

}  // namespace engram
