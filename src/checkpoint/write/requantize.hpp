// Streams a table into a file, in a new format or with changed rows, and measures what that loses.
#pragma once

#include <functional>
#include <optional>

#include "base/progress.hpp"
#include "checkpoint/write/journal.hpp"
#include "checkpoint/write/row_reader.hpp"
#include "formats/trellis_search.hpp"

namespace engram {

/// The errors are against the source's values, with the overlay applied.
struct ConvertReport {
  double relative_error = 0;
  double max_error = 0;
  int64_t source_table_bytes = 0;
  int64_t target_table_bytes = 0;
  double overlay_error = 0;  // of the overlay's rows, relative to their change
};

struct RequantizeOptions {
  RowDecoder (*decoder_of)(Encoding);
  std::function<std::unique_ptr<trellis::Search>(int bits, int width)> new_search;
  std::optional<std::string> table_type;  // absent keeps the bytes of all rows that do not change
  Progress progress;
};

class Requantizer {
 public:
  /// Reads nothing. Throws if the rows cannot be written as asked. The arguments outlive it.
  Requantizer(const StoredMatrix& table, const MergedOverlay& overlay,
              const RequantizeOptions& options);

  /// Whether the rows take a search, which is slow enough to need a journal.
  bool searches() const { return search_ != nullptr; }

  /// Its format, rows and constants. The scale and the constants are known after fit().
  const StoredMatrix& target() const { return target_; }

  /// Reads the table if the format depends on its values. `head_offsets` may be empty.
  void fit(std::vector<int64_t> head_offsets);

  /// Of the source's values, after fit() with a search.
  uint64_t fingerprint() const { return fingerprint_; }

  /// Writes whole rows into the tensor `name`, from where the journal stands if there is one.
  ConvertReport write(const SafetensorsWriter& writer, const std::string& name,
                      Journal* journal) const;

 private:
  struct Worker;

  int64_t fitting_bytes() const;
  void rewrite_piece(Worker& worker, int index, int64_t first, int64_t rows) const;
  void rewrite_row(Worker& worker, int64_t id) const;

  SourceRows source_;
  const RequantizeOptions& options_;
  StoredMatrix target_;
  RowDecoder target_decoder_ = nullptr;
  std::unique_ptr<trellis::Search> search_;
  uint64_t fingerprint_ = 0;
};

}  // namespace engram
