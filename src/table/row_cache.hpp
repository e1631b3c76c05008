#pragma once

#include <atomic>

#include "formats/rows.hpp"

namespace engram {

/// Spreads ids evenly over [0, buckets).
inline int64_t scatter(int64_t id, int64_t buckets) {
  const uint64_t mixed = static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15;
  return static_cast<int64_t>((__uint128_t{mixed} * static_cast<uint64_t>(buckets)) >> 64);
}

/// The hot rows of a table on disk, in at most `bytes` of memory, its index included. Any thread
/// may use it, and nobody waits long: a row whose set is busy counts as absent. A forked child
/// empties and takes over the sets that were busy at the fork.
class RowCache {
 public:
  RowCache(const RowFormat& format, int64_t bytes);

  /// The size past which a cache of a table with this many rows gains nothing.
  static int64_t useful_bytes(const RowFormat& format, int64_t rows);

  /// A find waits twice for memory. These start the two loads, each some ids before the next step.
  void prefetch_index(int64_t id) const;
  void prefetch_contents(int64_t id) const;

  /// Copies the row to row `index` of `to`, if it is here.
  bool find(int64_t id, const RowView& to, int64_t index);
  void insert(int64_t id, const RowBytes& row);

  int64_t cached_bytes() const { return filled_ * row_bytes(rows_.format); }

 private:
  struct Set;
  class Lock;

  int64_t set_of(int64_t id) const { return scatter(id, set_count_); }
  Set& set(int64_t index) const;

  int64_t set_count_;
  Buffer sets_;
  Buffer storage_;
  RowView rows_;  // way by way, so that memory is touched only as the cache fills
  mutable std::atomic<int64_t> filled_ = 0;
};

}  // namespace engram
