#include "table/batch_reader.hpp"

#include <fcntl.h>
#include <liburing.h>
#include <sched.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <optional>

#include "base/descriptor_budget.hpp"
#include "base/fork.hpp"

namespace engram {
namespace {

/// Reads in flight for each thread.
constexpr unsigned kDepth = 256;

/// Each ring is a file descriptor. Readers past this budget do without.
constinit DescriptorBudget ring_budget(8);

/// Reads of one file, which share a descriptor.
using Run = std::span<FileRead* const>;

/// Short enough that the disk's queue stays long while one is waited for.
Run first_run(Run reads) {
  size_t count = 1;
  while (count < std::min<size_t>(reads.size(), kDepth / 4) &&
         reads[count]->file == reads[0]->file) {
    ++count;
  }
  return reads.first(count);
}

/// Whether `step` went through. Otherwise `error` is the first of all so far.
template <class Step>
bool attempt(std::exception_ptr& error, const Step& step) {
  try {
    step();
    return true;
  } catch (const std::exception&) {
    if (!error) error = std::current_exception();
    return false;
  }
}

/// Calls visit(handle, read) for each read that is still to be done, and marks those that throw.
template <class Visit>
void for_each_left(Run run, std::exception_ptr& error, const Visit& visit) {
  std::optional<File::Handle> handle;
  for (FileRead* read : run) {
    if (read->bytes == 0 || read->failed) continue;
    read->failed = !attempt(error, [&] {
      if (!handle) handle.emplace(*read->file);
      visit(*handle, *read);
    });
  }
}

/// Takes the bytes from the page cache, or else has the kernel start to fetch them. A file system
/// may refuse both, as FUSE and tmpfs do.
void start(const File::Handle& handle, FileRead& read) {
  const iovec to{read.to, static_cast<size_t>(read.bytes)};
  if (preadv2(handle.descriptor(), &to, 1, read.offset, RWF_NOWAIT) == read.bytes) {
    read.bytes = 0;
  } else {
    posix_fadvise(handle.descriptor(), read.offset, read.bytes, POSIX_FADV_WILLNEED);
  }
}

void finish(const File::Handle& handle, FileRead& read) {
  handle.read(read.to, read.offset, read.bytes);
  read.bytes = 0;
}

/// Takes the completions that are there, and gives their number.
unsigned reap(io_uring* ring) {
  unsigned count = 0;
  for (io_uring_cqe* done = nullptr; io_uring_peek_cqe(ring, &done) == 0; ++count) {
    auto* read = static_cast<FileRead*>(io_uring_cqe_get_data(done));
    if (done->res == read->bytes) read->bytes = 0;
    io_uring_cqe_seen(ring, done);
  }
  return count;
}

}  // namespace

void BatchReader::CloseRing::operator()(io_uring* ring) const {
  io_uring_queue_exit(ring);
  delete ring;
  ring_budget.give_back();
}

// A forked child shares its parent's ring, and so must not use it.
void BatchReader::open_ring() {
  if (generation_ == fork_generation()) return;
  generation_ = fork_generation();
  ring_.reset();
  auto ring = std::make_unique<io_uring>();
  if (io_uring_queue_init(kDepth, ring.get(), 0) != 0) return;
  if (ring_budget.take(ring->ring_fd)) {
    ring_.reset(ring.release());
  } else {
    io_uring_queue_exit(ring.get());
  }
}

void BatchReader::read_by_ring(std::span<FileRead> reads) {
  io_uring* ring = ring_.get();
  unsigned in_flight = 0;
  for (size_t next = 0; next < reads.size() || in_flight > 0; in_flight -= reap(ring)) {
    for (; next < reads.size() && in_flight < kDepth; ++next) {
      FileRead& read = reads[next];
      const int descriptor = read.file->kept_descriptor();
      if (descriptor < 0) continue;
      ++in_flight;
      io_uring_sqe* entry = io_uring_get_sqe(ring);
      io_uring_prep_read(entry, descriptor, read.to, read.bytes, read.offset);
      io_uring_sqe_set_data(entry, &read);
    }
    // Waiting for a quarter keeps the disk's queue long, and the next submission large.
    const int result = io_uring_submit_and_wait(ring, next < reads.size() ? kDepth / 4 : in_flight);
    if (result >= 0 || result == -EINTR) continue;
    // The ring is given up, but not before the reads that the kernel took have ended.
    for (in_flight -= io_uring_sq_ready(ring); in_flight > 0; in_flight -= reap(ring))
      sched_yield();
    ring_.reset();
    return;
  }
}

// Starts each read well before it waits for that.
void BatchReader::read_ahead(std::span<FileRead> reads, std::exception_ptr& error) {
  left_.clear();
  for (FileRead& read : reads) {
    if (read.bytes > 0) left_.push_back(&read);
  }
  if (std::ranges::any_of(left_, [](auto* read) { return read->file->kept_descriptor() < 0; })) {
    std::ranges::sort(left_, {}, &FileRead::file);  // each run costs an open()
  }
  for (size_t done = 0, started = 0; done < left_.size();) {
    while (started < std::min(left_.size(), done + kDepth)) {
      const Run run = first_run(Run(left_).subspan(started));
      for_each_left(run, error, start);
      started += run.size();
    }
    const Run run = first_run(Run(left_).subspan(done));
    for_each_left(run, error, finish);
    done += run.size();
  }
}

void BatchReader::check_files(std::span<FileRead> reads, std::exception_ptr& error) {
  files_.clear();
  for (const FileRead& read : reads) {
    const auto at = std::ranges::lower_bound(files_, read.file);
    if (at == files_.end() || *at != read.file) files_.insert(at, read.file);
  }
  std::erase_if(files_, [&](const File* file) {
    return attempt(error, [&] { File::Handle(*file).expect_unchanged(); });
  });
  if (files_.empty()) return;
  for (FileRead& read : reads) read.failed |= std::ranges::binary_search(files_, read.file);
}

// What the ring left undone, for whatever reason, is read again the plain way, which names errors.
std::exception_ptr BatchReader::read(std::span<FileRead> reads) {
  if (reads.empty()) return nullptr;
  open_ring();
  if (ring_) read_by_ring(reads);
  std::exception_ptr error;
  read_ahead(reads, error);
  check_files(reads, error);
  return error;
}

}  // namespace engram
