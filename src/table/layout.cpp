#include "table/layout.hpp"

#include "base/error.hpp"

namespace engram {

BlockLayout::BlockLayout(const RowFormat& format, int64_t rows, int64_t max_block_bytes)
    : format_(format), rows_(rows) {
  for (int p = 0; p < kPlanes; ++p) strides_[p] = plane_bytes(format, p);
  const int64_t most = (max_block_bytes - kPlanes * kAlignment) / row_bytes(format);
  if (most < 1) {
    fail(ENGRAM_ERROR_DEVICE, "table: a row has {} bytes, but the device's buffers hold only {}",
         row_bytes(format), max_block_bytes);
  }
  block_rows_ = clamp(rows, 1, most);
}

int64_t BlockLayout::plane_offset(int64_t block, int plane) const {
  int64_t offset = 0;
  for (int p = 0; p < plane; ++p) offset += round_up(rows(block) * strides_[p], kAlignment);
  return offset;
}

void BlockLayout::describe(RowView& view, FunctionRef<Address(int64_t)> address_of_block) const {
  view.format = format_;
  view.rows = rows_;
  view.block_rows = block_rows_;
  view.strides = strides_;
  view.blocks.assign(blocks(), {});
  for (int64_t block = 0; block < blocks(); ++block) {
    for (int p = 0; p < kPlanes && strides_[p] > 0; ++p) {
      view.blocks[block][p] = address_of_block(block) + plane_offset(block, p);
    }
  }
}

void BlockLayout::describe(RowView& view, Address all_blocks) const {
  describe(view, [&](int64_t block) { return all_blocks + offset(block); });
}

}  // namespace engram
