// Matrices in their storage format: as a checkpoint has them, and as kernels read them.
#pragma once

#include <array>
#include <vector>

#include "base/buffer.hpp"
#include "base/file.hpp"
#include "base/tensor.hpp"
#include "formats/row_format.hpp"

namespace engram {

/// One plane of consecutive rows, which are StoredMatrix::stride() apart.
struct Extent {
  Address data;                      // with a file: no base, and the offset into the file
  std::shared_ptr<const File> file;  // null for memory
  Buffer owner;                      // null for a file, and for memory that the caller owns
};

/// Where a row is among a matrix's shards.
struct ShardSpot {
  int64_t shard;
  int64_t local;      // the row's number in its shard
  int64_t rows_left;  // in the shard, this one included
};

/// The small tensors that a format decodes all rows with, in host memory.
struct FormatConstants {
  std::vector<Tensor> tensors;  // in the order of the format's names for them
  std::vector<Buffer> owners;
  std::vector<uint8_t> packed;  // RowFormat::constants
};

/// A matrix in shards of `shard_rows` rows each, of which the last may be shorter, or in shards
/// that end at `shard_ends`.
struct StoredMatrix {
  RowFormat format;
  int64_t rows = 0;
  int64_t shard_rows = 0;
  int64_t rows_per_scale = 1;  // rows that share one row of the scale plane; 1 for a table
  Place place;                 // a borrowed table may be on a device; all else is on the host
  std::vector<std::array<Extent, kPlanes>> shards;
  std::vector<int64_t> shard_ends;  // only for shards of unequal sizes, which are never borrowed
  std::shared_ptr<const FormatConstants> constants;  // null for most formats
  bool whole_rows = false;  // a row's planes lie side by side, in their order; only in a file

  int64_t bytes() const { return rows * row_bytes(format); }
  int64_t stride(int plane) const {
    return whole_rows ? row_bytes(format) : plane_bytes(format, plane);
  }
  ShardSpot locate(int64_t index) const;

  /// For a matrix in host memory, as a projection is. Rows in files come from read_plane.hpp.
  RowBytes row(int64_t index) const;
};

/// Dequantizes rows of a matrix in host memory into `out`, [count, width] of `dtype`.
void decode_rows(const StoredMatrix& matrix, int64_t first, int64_t count, DType dtype, void* out);

/// Dequantizes one row in host memory. The plain form of what every backend's fetch does.
void decode_row(const RowFormat& format, const RowBytes& row, DType dtype, void* out);

/// Rows `first_row` to `first_row + rows` of a table, where a device's kernels can read them.
/// Any other row reads as zeros. CUDA gets one block, and WebGPU one for each binding.
struct RowView {
  RowFormat format;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t block_rows = 1;
  std::array<int64_t, kPlanes> strides{};  // bytes from one row to the next
  std::vector<std::array<Address, kPlanes>> blocks;

  bool holds(int64_t id) const { return id >= first_row && id - first_row < rows; }

  /// For a view of host memory that holds the row.
  RowBytes row(int64_t id) const {
    const int64_t local = id - first_row;
    const int64_t block = blocks.size() == 1 ? 0 : local / block_rows;
    RowBytes bytes{.id = id};
    for (int p = 0; p < kPlanes; ++p) {
      bytes.plane[p] = (blocks[block][p] + (local - block * block_rows) * strides[p]).as<uint8_t>();
    }
    return bytes;
  }
};

}  // namespace engram
