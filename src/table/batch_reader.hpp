#pragma once

#include <sys/uio.h>

#include <array>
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
/// forbids that. Both go through the page cache. Reads that share a page, or follow each other
/// without a gap, become one. It serves one thread at a time.
class BatchReader {
 public:
  /// The most reads in flight.
  static constexpr unsigned kDepth = 256;

  /// A batch of up to `reads` allocates nothing.
  explicit BatchReader(size_t reads);
  BatchReader() : BatchReader(0) {}

  /// Returns only when no read is in flight. Marks those that failed, and gives the first one's
  /// error; the others are done all the same. All reads of a file fail if it turns out to have
  /// changed. Of files that keep no descriptor, one is open at a time.
  [[nodiscard]] std::exception_ptr read(std::span<FileRead> reads, unsigned depth = kDepth);

 private:
  static constexpr int64_t kPageBytes = 4096;

  struct CloseRing {
    void operator()(io_uring* ring) const;
  };

  /// One read from the kernel's point of view.
  struct Request {
    std::span<FileRead*> reads;  // of one file, by offset
    std::span<iovec> targets;    // of those reads, and of the gaps between them
    int64_t bytes;
    bool ended = false;  // its reads are done, or marked as failed

    const File& file() const { return *reads.front()->file; }
    int64_t offset() const { return reads.front()->offset; }
  };

  void open_ring();
  void merge(std::span<FileRead> reads);
  void read_by_ring(unsigned depth);
  void read_ahead(unsigned depth, std::exception_ptr& error);
  void start(std::span<Request> run);
  static void finish(std::span<Request> run, std::exception_ptr& error);
  void check_files(std::exception_ptr& error) const;

  std::unique_ptr<io_uring, CloseRing> ring_;
  int64_t generation_ = -1;  // the fork_generation() in which a ring was last asked for
  // The scratch of one batch.
  std::vector<FileRead*> sorted_;  // by file and offset
  std::vector<iovec> targets_;
  std::vector<Request> requests_;
  std::array<uint8_t, kPageBytes> gap_{};  // takes the bytes that nobody wants
  bool can_skip_wait_ = true;              // whether RWF_NOWAIT has not been refused
};

}  // namespace engram
