#include "table/row_range.hpp"

#include "base/error.hpp"
#include "table/layout.hpp"

namespace engram {

RowRange::RowRange(StoredMatrix stored, const TableOptions& options) : stored_(std::move(stored)) {
  const int32_t rank = options.shard_rank;
  const int32_t count = options.shard_count;
  if (count < 1 || rank < 0 || rank >= count) {
    bad_value("shard: ({}, {}) is not a rank from 0 and a count above it", rank, count);
  }
  if (options.row_range) {
    const auto [first, end] = *options.row_range;
    if (count > 1) bad_value("row_range: it takes the place of shard, but both were given");
    if (first < 0 || end < first || end > stored_.rows) {
      bad_value("row_range: ({}, {}) is not a range from 0 to the table's {} rows", first, end,
                stored_.rows);
    }
    first_row_ = first;
    rows_ = end - first;
    return;
  }
  const int64_t each = stored_.rows / count;
  const int64_t longer = stored_.rows % count;
  first_row_ = rank * each + std::min<int64_t>(rank, longer);
  rows_ = each + (rank < longer ? 1 : 0);
}

bool RowRange::is_borrowed() const {
  const Extent& codes = stored_.shards.front()[kCodes];
  return !codes.file && !codes.owner;
}

bool RowRange::is_in_files() const {
  for (const auto& shard : stored_.shards) {
    for (int p = 0; p < kPlanes; ++p) {
      if (plane_bytes(format(), p) > 0 && !shard[p].file) return false;
    }
  }
  return true;
}

RowView RowRange::view(int64_t max_block_bytes) const {
  RowView view{format(), first_row_, rows_, aligned_block_rows(format(), rows_, max_block_bytes)};
  for (int p = 0; p < kPlanes; ++p) view.strides[p] = plane_bytes(format(), p);
  for (int64_t row = 0; row == 0 || row < rows_; row += view.block_rows) {
    auto& planes = view.blocks.emplace_back();
    for (int p = 0; p < kPlanes && view.strides[p] > 0; ++p) {
      planes[p] = stored_.shards.front()[p].data + (first_row_ + row) * view.strides[p];
    }
  }
  return view;
}

}  // namespace engram
