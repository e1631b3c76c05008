// How rows lie in the memory that this part allocates.
#pragma once

#include "base/function_ref.hpp"
#include "formats/rows.hpp"

namespace engram {

/// Rows in blocks, one block to a device buffer. A block has each plane in turn, as the checkpoint
/// stores it, so that rows keep the alignment that kernels like and a load is a plain read.
class BlockLayout {
 public:
  /// Of a plane within its block, and of a block's size: what a WebGPU binding needs.
  static constexpr int64_t kAlignment = 256;

  BlockLayout(const RowFormat& format, int64_t rows,
              int64_t max_block_bytes = std::numeric_limits<int64_t>::max());

  int64_t rows() const { return rows_; }
  int64_t blocks() const { return std::max<int64_t>(1, ceil_div(rows_, block_rows_)); }
  int64_t first_row(int64_t block) const { return block * block_rows_; }
  int64_t rows(int64_t block) const { return std::min(block_rows_, rows_ - first_row(block)); }

  int64_t stride(int plane) const { return strides_[plane]; }
  int64_t plane_offset(int64_t block, int plane) const;
  int64_t bytes(int64_t block) const { return plane_offset(block, kPlanes); }

  /// With the blocks one after another.
  int64_t offset(int64_t block) const { return block * bytes(0); }
  int64_t bytes() const { return offset(blocks() - 1) + bytes(blocks() - 1); }

  /// Points `view` at the blocks. Allocates nothing if it has had as many before.
  void describe(RowView& view, FunctionRef<Address(int64_t)> address_of_block) const;
  void describe(RowView& view, Address all_blocks) const;

 private:
  RowFormat format_;
  int64_t rows_;
  int64_t block_rows_;
  std::array<int64_t, kPlanes> strides_{};
};

/// The rows of each block, when an array that lies elsewhere is cut to fit a device's bindings.
/// Each cut is at a multiple of the alignment in every plane.
inline int64_t aligned_block_rows(const RowFormat& format, int64_t rows, int64_t max_block_bytes) {
  constexpr int64_t kStep = BlockLayout::kAlignment;
  return clamp(rows, 1, std::max(kStep, max_block_bytes / row_bytes(format) / kStep * kStep));
}

/// Starts to load every cache line of a row in host memory.
inline void prefetch_row(const RowView& from, int64_t id) {
  asm volatile("");  // GCC drops the calls of a function that does nothing but prefetch
  constexpr int64_t kCacheLine = 64;
  const RowBytes row = from.row(id);
  for (int p = 0; p < kPlanes && from.strides[p] > 0; ++p) {
    for (int64_t at = 0; at < from.strides[p]; at += kCacheLine) {
      __builtin_prefetch(row.plane[p] + at, 0, 2);
    }
    __builtin_prefetch(row.plane[p] + from.strides[p] - 1, 0, 2);
  }
}

/// Writes a row of a view of host memory that this part allocated.
inline void copy_row(const RowView& to, int64_t index, const RowBytes& from) {
  const RowBytes row = to.row(index);
  for (int p = 0; p < kPlanes && to.strides[p] > 0; ++p) {
    memcpy(const_cast<uint8_t*>(row.plane[p]), from.plane[p], to.strides[p]);
  }
}

}  // namespace engram
