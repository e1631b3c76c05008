#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

namespace engram {

/// While one exists, this program's files behave as on FUSE with direct I/O in a container: there
/// is no io_uring and no page cache to copy from, so every byte comes by a plain read, which it
/// sees.
class MockDisk {
 public:
  struct Read {
    int64_t offset;
    int64_t bytes;
  };

  /// Gives the bytes to deliver, or minus an errno. It runs on the thread that reads.
  using Answer = std::function<int64_t(const Read&)>;

  explicit MockDisk(Answer answer = [](const Read& read) { return read.bytes; });
  ~MockDisk();
  MockDisk(const MockDisk&) = delete;
  MockDisk& operator=(const MockDisk&) = delete;

  /// Records the read, and answers it.
  int64_t serve(const Read& read);
  std::vector<Read> reads() const;

  std::atomic<bool> has_page_cache = false;  // lets copies from a mapping through

 private:
  Answer answer_;
  mutable std::mutex mutex_;
  std::vector<Read> reads_;
};

}  // namespace engram
