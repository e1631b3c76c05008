#pragma once

#include <sys/uio.h>

#include <atomic>
#include <span>
#include <vector>

#include "base/buffer.hpp"
#include "base/file.hpp"

namespace engram {

/// Copies rows out of the page cache, through mappings of their files, several times as fast as a
/// read for each does. Any thread may use it.
///
/// This process never loads from a mapping, which would raise SIGBUS where a file was cut short or
/// the disk fails. It only prefetches, which cannot fault, and has the kernel do the copies, which
/// then end with an error.
///
/// A page that is not cached stalls a copy, while reads wait for hundreds of pages at once. So the
/// copies live on a budget: they earn the time that they save, and pay for the time that they wait.
class FileMappings {
 public:
  /// The files are mapped once some thousand rows have been asked for, all of them or none: none
  /// under a limit of the address space, or if one is refused.
  explicit FileMappings(std::span<const File* const> files);

  /// Of files[index], for copy() and for prefetches, after a positive allowance().
  const uint8_t* bytes(size_t index) const { return static_cast<uint8_t*>(mappings_[index].get()); }

  /// How many of `rows` the next copy should have. With 0, all of them are to be read.
  int64_t allowance(int64_t rows);

  /// Whether all `spans`, of these rows, are now in `to`, one after the other. They count only once
  /// their files are found unchanged.
  bool copy(std::span<const iovec> spans, int64_t rows, iovec to);

 private:
  bool map_once();
  void add_to_budget(int64_t nanoseconds);

  std::span<const File* const> files_;
  std::atomic_flag tried_;
  std::atomic<bool> mapped_ = false;
  std::vector<Buffer> mappings_;
  std::atomic<int64_t> budget_;  // nanoseconds; a guide only, so an update may be lost
};

}  // namespace engram
