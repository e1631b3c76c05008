#pragma once

#include "table/file_mappings.hpp"
#include "table/whole_row.hpp"

namespace engram {

/// Where the rows of a table on disk lie. It keeps the files open, and any thread may use it.
class RowFiles {
 public:
  /// One plane of one shard.
  struct Plane {
    const File* file = nullptr;  // null for a plane in memory
    size_t file_index = 0;       // among files()
    Address data;                // of the shard's first row, as in Extent
    int64_t stride = 0;
  };

  struct Row {
    const Plane* planes;  // of its shard
    int64_t local;        // its number there

    Address address(int plane) const { return planes[plane].data + local * planes[plane].stride; }
  };

  explicit RowFiles(StoredMatrix stored);

  Row find(int64_t id) const {
    const ShardSpot spot = stored_.locate(id);
    return {shards_[spot.shard].data(), spot.local};
  }

  /// In memory, or in its file's mapping, which must exist.
  const uint8_t* pointer(const Row& row, int plane) const {
    const Address at = row.address(plane);
    if (row.planes[plane].file == nullptr) return at.as<uint8_t>();
    return mappings_.bytes(row.planes[plane].file_index) + at.offset;
  }

  const WholeRow& whole_row() const { return whole_row_; }
  std::span<const File* const> files() const { return files_; }
  FileMappings& mappings() { return mappings_; }

 private:
  StoredMatrix stored_;
  WholeRow whole_row_;
  std::vector<const File*> files_;  // each once, by address
  FileMappings mappings_;
  std::vector<std::array<Plane, kPlanes>> shards_;
};

}  // namespace engram
