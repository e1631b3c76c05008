#pragma once

#include <atomic>
#include <span>

#include "table/whole_row.hpp"

namespace engram {

/// Fewer rows are not worth a thread: they take about 40 microseconds from the page cache.
constexpr int64_t kFewestPieceRows = 128;

/// The rows of one call that the cache did not have, in the call's scratch. Each id is fetched
/// once, for the first row to claim it, and its repeats are copied from there.
class MissingRows {
 public:
  static int64_t scratch_bytes(int64_t count);

  MissingRows(IntArray ids, int64_t count, void* scratch, int threads);

  // First, any threads call these two.

  /// Gives the rows that are the first with their ids, which overwrite the first of `rows`.
  std::span<WantedRow> claim(std::span<WantedRow> rows);

  /// Sets claimed rows aside, to be read.
  void defer(std::span<const WantedRow> rows);

  /// Then one thread takes those, roughly by id, so that the rows of a page stay together.
  std::span<WantedRow> take_deferred();

  /// At last, once the claimed rows are there or marked as failed.
  void copy_repeats(const RowView& to, uint8_t* failed, int threads) const;

 private:
  struct Repeat {
    int64_t index;
    int64_t first;  // the index that claimed its id
  };

  IntArray ids_;
  int64_t count_;
  int64_t* claims_;  // a hash table of 2 * count indices, or -1
  // No row is both, so these grow towards each other in one array.
  WantedRow* deferred_;
  Repeat* repeats_end_;
  std::atomic<int64_t> deferred_count_ = 0;
  std::atomic<int64_t> repeat_count_ = 0;
};

}  // namespace engram
