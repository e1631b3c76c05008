#include "table/row_range.hpp"

#include "base/error.hpp"
#include "formats/read_plane.hpp"
#include "table/layout.hpp"

namespace engram {

RowRange::RowRange(StoredMatrix stored, int32_t rank, int32_t count) : stored_(std::move(stored)) {
  if (count < 1 || rank < 0 || rank >= count) {
    bad_value("shard: ({}, {}) is not a rank from 0 and a count above it", rank, count);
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

RowView RowRange::view(int64_t max_shard_bytes) const {
  RowView view{format(), first_row_, rows_, aligned_shard_rows(format(), rows_, max_shard_bytes)};
  for (int p = 0; p < kPlanes; ++p) view.strides[p] = plane_bytes(format(), p);
  for (int64_t row = 0; row == 0 || row < rows_; row += view.shard_rows) {
    auto& planes = view.shards.emplace_back();
    for (int p = 0; p < kPlanes && view.strides[p] > 0; ++p) {
      planes[p] = stored_.shards.front()[p].data + (first_row_ + row) * view.strides[p];
    }
  }
  return view;
}

void RowRange::read(int plane, int64_t first, int64_t count, uint8_t* to) const {
  read_plane(stored_, plane, first, count, to);
}

}  // namespace engram
