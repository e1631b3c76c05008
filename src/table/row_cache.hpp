#pragma once

#include <atomic>
#include <span>

#include "table/whole_row.hpp"

namespace engram {

/// Spreads ids evenly over [0, buckets).
inline int64_t scatter(int64_t id, int64_t buckets) {
  const uint64_t mixed = static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15;
  return static_cast<int64_t>((__uint128_t{mixed} * static_cast<uint64_t>(buckets)) >> 64);
}

/// The hot rows of a table on disk, and the advised ones, in at most `bytes` of memory, its index
/// included. Any thread may use it, and nobody waits long: a row whose set is busy counts as
/// absent. A forked child takes over the sets that were busy at the fork.
///
/// Each method takes many rows, so that it can prefetch.
class RowCache {
 public:
  RowCache(const RowFormat& format, int64_t bytes);

  /// The size past which a cache of a table with this many rows gains nothing.
  static int64_t useful_bytes(const RowFormat& format, int64_t rows);

  // A pinned row stays until it is copied out, or until the cache has been offered several times as
  // many rows as it holds.

  // These two give the rows that are not here, which overwrite the first of `rows`.
  std::span<WantedRow> copy_out(std::span<WantedRow> rows, const RowView& to);
  std::span<WantedRow> pin(std::span<WantedRow> rows);

  /// Where there is no free room, it takes only rows that it was offered lately: most n-grams never
  /// come again. It overwrites `rows`.
  void offer(std::span<WantedRow> rows, const RowView& from);

  /// Takes each row that finds a place which is not pinned.
  void insert_pinned(std::span<const WantedRow> rows, const RowView& from);

  int64_t cached_bytes() const { return filled_ * whole_row_.bytes(); }

 private:
  struct Set;
  class Lock;

  template <class Visit>
  std::span<WantedRow> visit_present(std::span<WantedRow> rows, const Visit& visit);

  void insert(std::span<const WantedRow> rows, const RowView& from, bool pins);
  Set& set_of(int64_t id) const;
  uint8_t* row_at(const Set& set, int way) const;

  WholeRow whole_row_;
  int64_t set_count_;
  Buffer sets_;
  Buffer rows_;  // way by way, so that memory is touched only as the cache fills
  std::atomic<int64_t> filled_ = 0;
};

}  // namespace engram
