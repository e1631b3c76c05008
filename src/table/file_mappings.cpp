#include "table/file_mappings.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <utility>

namespace engram {
namespace {

/// A process has 65,530 mappings by default.
constexpr size_t kMostFiles = 4096;

/// A page's first use through a mapping costs more than a read, so a brief job does without.
constexpr int64_t kRowsBeforeMapping = 4096;

// The budget, in nanoseconds.
constexpr int64_t kSavedByRow = 800;  // over a read from the page cache
constexpr int64_t kEarnedByRead =
    32;  // so that a cold file is tried again, every few thousand rows
constexpr int64_t kMostSaved = 2'000'000;
constexpr int64_t kMostOwed = 1'000'000;

// A copy that is faster than this has not waited for a disk.
constexpr int64_t kQuickCall = 10'000;
constexpr int64_t kQuickSpan = 200;

/// Null if it is refused, as by FUSE with direct I/O.
Buffer map(const File& file) {
  const size_t bytes = file.size();
  void* data = mmap(nullptr, bytes, PROT_NONE, MAP_SHARED, File::Handle(file).descriptor(), 0);
  if (data == MAP_FAILED) return nullptr;
  Buffer mapping(data, [bytes](void* start) { munmap(start, bytes); });
  // Under mlockall(MCL_FUTURE), a mapping that is readable from the start loads the whole file.
  munlock(data, bytes);
  const bool ready =
      mprotect(data, bytes, PROT_READ) == 0 && madvise(data, bytes, MADV_RANDOM) == 0;
  return ready ? mapping : nullptr;
}

/// Whether this thread may have waited for a page since it last asked. Mapping a cached page, or
/// losing the core, is no such wait. A sandbox that counts no faults cannot tell them apart.
bool may_have_waited() {
  thread_local int64_t major_faults = 0;
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return std::exchange(major_faults, usage.ru_majflt) != usage.ru_majflt || usage.ru_minflt == 0;
}

}  // namespace

FileMappings::FileMappings(std::span<const File* const> files)
    : files_(files), budget_(-kRowsBeforeMapping * kEarnedByRead) {}

// Other threads do not wait for the one that maps: they go on reading.
bool FileMappings::map_once() {
  if (mapped_) return true;
  if (tried_.test_and_set()) return false;
  rlimit address_space{};
  getrlimit(RLIMIT_AS, &address_space);
  if (address_space.rlim_cur != RLIM_INFINITY || files_.size() > kMostFiles) return false;
  std::vector<Buffer> mappings;
  try {
    for (const File* file : files_) {
      if (!mappings.emplace_back(map(*file))) return false;
    }
  } catch (const std::exception&) {
    return false;  // a file could not be opened again, which its reads will report
  }
  mappings_ = std::move(mappings);
  mapped_ = true;
  return true;
}

void FileMappings::add_to_budget(int64_t nanoseconds) {
  const int64_t before = budget_.load(std::memory_order_relaxed);
  const int64_t after = clamp(before + nanoseconds, -kMostOwed, kMostSaved);
  if (after != before) budget_.store(after, std::memory_order_relaxed);
}

// After a debt, the copies start with one row and double, so a cold file costs each try one wait.
int64_t FileMappings::allowance(int64_t rows) {
  const int64_t budget = budget_.load(std::memory_order_relaxed);
  if (budget >= 0) return map_once() ? std::min(rows, 1 + budget / kSavedByRow) : 0;
  add_to_budget(std::min(rows * kEarnedByRead, -budget));
  return 0;
}

bool FileMappings::copy(std::span<const iovec> spans, int64_t rows, iovec to) {
  const auto start = std::chrono::steady_clock::now();
  // The scattered side is the "local" one, which costs no pinning of pages.
  const ssize_t copied = process_vm_writev(gettid(), spans.data(), spans.size(), &to, 1, 0);
  if (std::cmp_not_equal(copied, to.iov_len)) {
    budget_.store(-kMostOwed, std::memory_order_relaxed);
    return false;
  }
  const int64_t took = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  const bool waited = took > kQuickCall + kQuickSpan * std::ssize(spans) && may_have_waited();
  add_to_budget(rows * kSavedByRow - (waited ? took : 0));
  return true;
}

}  // namespace engram
