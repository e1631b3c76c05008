// Lets a long conversion go on where it was stopped.
//
// The unfinished file stays under a name of its own. It lacks the length of its header, so that no
// reader takes it for a checkpoint, and it ends in a record of how far the rows are done.
#pragma once

#include "checkpoint/write/safetensors_writer.hpp"

namespace engram {

/// Sums of squares, and the largest magnitude of an error, over the rows so far.
struct Losses {
  double values = 0;
  double errors = 0;
  double changes = 0;  // that an overlay made
  double changed_errors = 0;
  double largest_error = 0;
};

class Journal {
 public:
  struct Record {
    uint64_t fingerprint;  // of the header and the source's values
    int64_t rows = 0;
    Losses losses;
  };

  /// For a resumable file that is laid out. Throws, and leaves it alone, if it has anything but an
  /// earlier attempt at the same.
  Journal(OutputFile& file, const SafetensorsWriter& writer, uint64_t source_fingerprint);

  const Record& last() const { return record_; }

  /// After that many rows were written.
  void note(int64_t rows, const Losses& losses);

  /// Makes the file whole, and commits it. If it cannot have its name, it is unfinished again.
  void finish();

 private:
  bool is_whole() const;

  OutputFile& file_;
  const SafetensorsWriter& writer_;
  int64_t record_at_;  // within one sector, so that it is written whole or not at all
  Record record_;
};

}  // namespace engram
