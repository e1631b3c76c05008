#pragma once

#include "table/batch_reader.hpp"
#include "table/row_files.hpp"

namespace engram {

/// Brings rows from their files into a view of host memory. It serves one thread at a time.
class RowFetcher {
 public:
  /// The most rows of one call, which then allocates nothing.
  static constexpr int64_t kMostRows = 4096;

  explicit RowFetcher(RowFiles& files);

  /// Copies rows out of the page cache, as far as that pays. It moves those to the front of `rows`,
  /// and gives their number. Whatever goes wrong is left to read(), which names the error.
  size_t copy_cached(std::span<WantedRow> rows, const RowView& to);

  /// Sets failed[index] for the rows that could not be read, and gives the first error.
  [[nodiscard]] std::exception_ptr read(std::span<const WantedRow> rows, const RowView& to,
                                        uint8_t* failed, unsigned depth = BatchReader::kDepth);

 private:
  bool copy_group(std::span<const WantedRow> rows, const RowView& to);
  bool copied_files_are_unchanged();

  RowFiles& files_;
  int64_t group_rows_;
  std::vector<iovec> spans_;
  std::vector<uint8_t> group_;        // whole rows
  std::vector<uint8_t> copied_from_;  // for each file
  BatchReader reader_;
  std::vector<FileRead> reads_;
  std::vector<int64_t> read_for_;  // the index of each read's row
};

}  // namespace engram
