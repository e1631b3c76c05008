#pragma once

#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "base/file.hpp"

struct io_uring;

namespace engram {

struct FileRead {
  const File* file;
  int64_t offset;
  int64_t bytes;
  uint8_t* to;
  bool failed = false;
};

/// Does many small reads with many in flight: through io_uring, or by read-ahead where the kernel
/// forbids that. Both go through the page cache. It serves one thread at a time.
class BatchReader {
 public:
  BatchReader() { open_ring(); }

  /// Returns only when no read is in flight. Overwrites the reads' sizes. Marks those that failed,
  /// and gives the first one's error; the others are done all the same. All reads of a file fail if
  /// it turns out to have changed. Of files that keep no descriptor, one is open at a time.
  [[nodiscard]] std::exception_ptr read(std::span<FileRead> reads);

 private:
  struct CloseRing {
    void operator()(io_uring* ring) const;
  };

  void open_ring();

  // Each of these marks a read that came whole by setting its size to 0.
  void read_by_ring(std::span<FileRead> reads);
  void read_ahead(std::span<FileRead> reads, std::exception_ptr& error);

  void check_files(std::span<FileRead> reads, std::exception_ptr& error);

  std::unique_ptr<io_uring, CloseRing> ring_;
  int64_t generation_ = -1;         // the fork_generation() in which a ring was last asked for
  std::vector<FileRead*> left_;     // scratch of read_ahead()
  std::vector<const File*> files_;  // scratch of check_files()
};

}  // namespace engram
