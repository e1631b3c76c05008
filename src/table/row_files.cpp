#include "table/row_files.hpp"

#include <algorithm>

namespace engram {
namespace {

std::vector<const File*> distinct_files(const StoredMatrix& stored) {
  std::vector<const File*> files;
  for (const auto& shard : stored.shards) {
    for (const Extent& extent : shard) {
      if (extent.file) files.push_back(extent.file.get());
    }
  }
  std::ranges::sort(files);
  files.erase(std::unique(files.begin(), files.end()), files.end());
  return files;
}

}  // namespace

RowFiles::RowFiles(StoredMatrix stored)
    : stored_(std::move(stored)),
      whole_row_(stored_.format),
      files_(distinct_files(stored_)),
      mappings_(files_),
      shards_(stored_.shards.size()) {
  // Rows are scattered, so the pages after one would be read for nothing.
  for (const File* file : files_) file->expect_random_reads();
  for (size_t s = 0; s < shards_.size(); ++s) {
    for (int p = 0; p < whole_row_.planes(); ++p) {
      const Extent& extent = stored_.shards[s][p];
      const File* file = extent.file.get();
      const size_t file_index = std::ranges::lower_bound(files_, file) - files_.begin();
      shards_[s][p] = {file, file_index, extent.data, stored_.stride(p)};
    }
  }
}

}  // namespace engram
