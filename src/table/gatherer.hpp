// What the tables that the host gathers from have in common.
#pragma once

#include <exception>

#include "table/row_range.hpp"
#include "table/table.hpp"

namespace engram {

/// Copies rows into host memory, with the scratch of one call.
class RowReader {
 public:
  virtual ~RowReader() = default;

  /// Row i of `to` becomes row ids[i] of the table, or zeros if the range does not hold that.
  /// Gives what the call adds to the table's totals, but for the time.
  virtual TableStats read(IntArray ids, const RowView& to, int threads) = 0;

  /// Not while a read runs.
  virtual void reserve(int64_t /*count*/) {}
};

class GatheringTable : public Table {
 public:
  GatheringTable(RowRange range, Memory& device) : range_(std::move(range)), device_(device) {}

  const RowFormat& format() const final { return range_.format(); }
  int64_t first_row() const final { return range_.first_row(); }
  int64_t rows() const final { return range_.rows(); }
  std::unique_ptr<Gatherer> new_gatherer() final;
  void check() final;
  TableStats stats() const override;

  const RowRange& range() const { return range_; }
  Memory& device() const { return device_; }

  virtual std::unique_ptr<RowReader> new_reader() = 0;
  virtual bool can_fail() const { return false; }

  /// reader.read(), counted and timed.
  void read(RowReader& reader, IntArray ids, const RowView& to, int threads);

  /// Keeps the error of a queued read for check(), unless an earlier one waits there.
  void defer(std::exception_ptr error);

 private:
  RowRange range_;
  Memory& device_;
  TableStats totals_;         // under the brief lock
  std::exception_ptr error_;  // the same
};

}  // namespace engram
