#pragma once

#include "table/kernels.hpp"
#include "table/options.hpp"

namespace engram {

/// The consecutive rows of a stored table that one process holds. Ids stay global everywhere.
class RowRange {
 public:
  /// The options' row_range, or their rank's part. Those differ by at most one row.
  RowRange(StoredMatrix stored, const TableOptions& options);

  const StoredMatrix& stored() const { return stored_; }
  const RowFormat& format() const { return stored_.format; }
  int64_t first_row() const { return first_row_; }
  int64_t rows() const { return rows_; }
  int64_t bytes() const { return rows_ * row_bytes(format()); }
  HeldRows held() const { return {first_row_, rows_, stored_.rows}; }

  /// Whether the rows are in memory that the caller owns, rather than in a checkpoint.
  bool is_borrowed() const;
  bool is_in_files() const;

  /// The rows of a borrowed table, which is one array for each plane, where they are.
  RowView view(int64_t max_block_bytes) const;

 private:
  StoredMatrix stored_;
  int64_t first_row_ = 0;
  int64_t rows_ = 0;
};

}  // namespace engram
