#include "table/row_cache.hpp"

#include <sched.h>

#include <memory>

#include "base/fork.hpp"

namespace engram {
namespace {

constexpr int kWays = 7;
constexpr int64_t kSetBytes = 128;

/// A row waits twice for memory: for its set, and then for its bytes. Each is prefetched this many
/// rows before the next step.
constexpr size_t kLookAhead = 8;

// An entry is 0, or has these fields. Its last two, read as one number, are its worth.
constexpr uint64_t kUses = 0b0011;  // after the first
constexpr uint64_t kPins = 0b1100;  // the fades that it stays pinned for
constexpr uint64_t kOnePin = 0b0100;
constexpr uint64_t kWorth = kPins | kUses;

uint64_t entry_for(int64_t id) { return static_cast<uint64_t>(id + 1) << 4; }
uint64_t pinned(uint64_t entry) { return (entry & ~kPins) | (2 * kOnePin); }
uint64_t used(uint64_t entry) { return entry + ((entry & kUses) < kUses ? 1 : 0); }

}  // namespace

/// Two cache lines: the rows that are here, and marks of those that were turned away lately. A new
/// row replaces the least used one. Counts fade, so that what was hot once can leave.
///
/// Only the holder writes it. Others may read the atomic parts, for a guess.
struct alignas(kSetBytes) RowCache::Set {
  static constexpr int kOffersToFade = 32;

  std::atomic<uint32_t> holder = 0;  // 0, or 1 + the fork_generation() of the thread that has it
  std::atomic<uint8_t> hand = 0;
  uint8_t offers = 0;
  std::array<std::atomic<uint64_t>, kWays> entries{};
  std::array<uint16_t, kOffersToFade> turned_away{};

  uint64_t entry(int way) const { return entries[way].load(std::memory_order_relaxed); }
  void set_entry(int way, uint64_t entry) { entries[way].store(entry, std::memory_order_release); }

  int way_of(int64_t id) const {
    for (int way = 0; way < kWays; ++way) {
      if ((entry(way) & ~kWorth) == entry_for(id)) return way;
    }
    return -1;
  }

  /// Among equals the hand goes round, so empty ways fill first and then the oldest goes.
  int victim() const {
    const unsigned first = hand.load(std::memory_order_relaxed);
    unsigned least = ~0U;  // the worth, then the distance from the hand, then the way
    for (unsigned way = 0; way < kWays; ++way) {
      const auto worth = static_cast<unsigned>(entry(static_cast<int>(way)) & kWorth);
      least = std::min(least, worth << 6 | ((way - first) & 7) << 3 | way);
    }
    return static_cast<int>(least & 7);
  }

  void count_offer() {
    offers = (offers + 1) % kOffersToFade;
    for (int way = 0; offers == 0 && way < kWays; ++way) {
      const uint64_t old = entry(way);
      set_entry(way, old - ((old & kUses) > 0 ? 1 : 0) - ((old & kPins) > 0 ? kOnePin : 0));
    }
  }

  bool admits(int64_t id) {
    if (entry(kWays - 1) == 0) return true;  // the ways fill in order
    const auto mark = static_cast<uint16_t>((id * 0xBF58476D1CE4E5B9 >> 48) | 1);
    uint16_t matches = 0;
    for (const uint16_t other : turned_away) matches += other == mark ? 1 : 0;
    if (matches > 0) return true;
    turned_away[offers] = mark;
    count_offer();
    return false;
  }

  /// The way for a new row, or -1 if all are pinned.
  int make_room() {
    count_offer();
    const int way = victim();
    if ((entry(way) & kPins) > 0) return -1;
    hand.store(way + 1, std::memory_order_relaxed);
    return way;
  }
};

/// Holds a set, unless that stays busy for long.
class RowCache::Lock {
 public:
  Lock(Set& set, uint32_t generation) {
    constexpr int kTries = 100;
    for (int i = 0; i < kTries; ++i) {
      if (set.holder.exchange(generation + 1, std::memory_order_acquire) != generation + 1) {
        set_ = &set;
        return;
      }
      sched_yield();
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
    : whole_row_(format),
      set_count_(bytes / (kSetBytes + kWays * whole_row_.bytes())),
      sets_(allocate_host(set_count_ * kSetBytes)),
      rows_(allocate_host(set_count_ * kWays * whole_row_.bytes())) {
  static_assert(sizeof(Set) == kSetBytes);
  std::uninitialized_default_construct_n(static_cast<Set*>(sets_.get()), set_count_);
}

// Sets fill unevenly. At a quarter full on average, few overflow.
int64_t RowCache::useful_bytes(const RowFormat& format, int64_t rows) {
  return (4 * rows / kWays + 1) * (kSetBytes + kWays * row_bytes(format));
}

RowCache::Set& RowCache::set_of(int64_t id) const {
  return static_cast<Set*>(sets_.get())[scatter(id, set_count_)];
}

uint8_t* RowCache::row_at(const Set& set, int way) const {
  const int64_t index = way * set_count_ + (&set - static_cast<Set*>(sets_.get()));
  return static_cast<uint8_t*>(rows_.get()) + index * whole_row_.bytes();
}

template <class Visit>
std::span<WantedRow> RowCache::visit_present(std::span<WantedRow> rows, const Visit& visit) {
  if (set_count_ == 0) return rows;
  const uint32_t generation = fork_generation();
  const auto try_to_visit = [&](const WantedRow& row) {
    Set& set = set_of(row.id);
    const Lock lock(set, generation);
    const int way = lock ? set.way_of(row.id) : -1;
    if (way >= 0) visit(set, way, row);
    return way >= 0;
  };
  std::array<bool, kLookAhead> seen{};
  size_t absent = 0;
  for (size_t next = 0; next < rows.size() + 2 * kLookAhead; ++next) {
    if (next < rows.size()) __builtin_prefetch(&set_of(rows[next].id));
    bool& present = seen[next % kLookAhead];
    if (const size_t i = next - 2 * kLookAhead; i < rows.size()) {
      if (!present || !try_to_visit(rows[i])) rows[absent++] = rows[i];
    }
    if (const size_t i = next - kLookAhead; i < rows.size()) {
      const Set& set = set_of(rows[i].id);
      const int way = set.way_of(rows[i].id);
      present = way >= 0;
      if (present) {
        prefetch_line_to_write(&set);  // for the lock
        prefetch_bytes(row_at(set, way), whole_row_.bytes());
      }
    }
  }
  return rows.first(absent);
}

// Advice and the lookup that follows it count as one use.
std::span<WantedRow> RowCache::copy_out(std::span<WantedRow> rows, const RowView& to) {
  return visit_present(rows, [&](Set& set, int way, const WantedRow& row) {
    const uint64_t entry = set.entry(way);
    set.set_entry(way, (entry & kPins) > 0 ? entry & ~kPins : used(entry));
    whole_row_.split(to.row(row.index), row_at(set, way));
  });
}

std::span<WantedRow> RowCache::pin(std::span<WantedRow> rows) {
  return visit_present(rows, [](Set& set, int way, const WantedRow& /*row*/) {
    set.set_entry(way, pinned(used(set.entry(way))));
  });
}

void RowCache::offer(std::span<WantedRow> rows, const RowView& from) {
  if (set_count_ == 0) return;
  const uint32_t generation = fork_generation();
  size_t admitted = 0;
  for (size_t next = 0; next < rows.size() + 2 * kLookAhead; ++next) {
    if (next < rows.size()) {
      const Set& set = set_of(rows[next].id);
      prefetch_line_to_write(&set);
      prefetch_line_to_write(&set.turned_away);
    }
    if (const size_t i = next - 2 * kLookAhead; i < rows.size()) {
      Set& set = set_of(rows[i].id);
      if (const Lock lock(set, generation); lock && set.admits(rows[i].id)) {
        rows[admitted++] = rows[i];
      }
    }
  }
  insert(rows.first(admitted), from, false);
}

void RowCache::insert_pinned(std::span<const WantedRow> rows, const RowView& from) {
  if (set_count_ > 0) insert(rows, from, true);
}

void RowCache::insert(std::span<const WantedRow> rows, const RowView& from, bool pins) {
  const uint32_t generation = fork_generation();
  int64_t filled = 0;
  const auto insert_one = [&](const WantedRow& row) {
    Set& set = set_of(row.id);
    const Lock lock(set, generation);
    const int way = lock && set.way_of(row.id) < 0 ? set.make_room() : -1;
    if (way < 0) return;
    const bool was_free = set.entry(way) == 0;
    filled += was_free ? 1 : 0;
    // No entry names a half-written row, so a child that is forked meanwhile finds none.
    set.set_entry(way, 0);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    whole_row_.join(row_at(set, way), from.row(row.index));
    const uint64_t entry = entry_for(row.id);
    // A row that a full set admits has been used before.
    set.set_entry(way, pins ? pinned(entry) : entry + (was_free ? 0 : 1));
  };
  for (size_t next = 0; next < rows.size() + 2 * kLookAhead; ++next) {
    if (next < rows.size()) prefetch_line_to_write(&set_of(rows[next].id));
    if (const size_t i = next - kLookAhead; i < rows.size()) {
      const Set& set = set_of(rows[i].id);
      prefetch_bytes(row_at(set, set.victim()), whole_row_.bytes());
    }
    if (const size_t i = next - 2 * kLookAhead; i < rows.size()) insert_one(rows[i]);
  }
  filled_ += filled;
}

}  // namespace engram
