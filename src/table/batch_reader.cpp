#include "table/batch_reader.hpp"

#include <fcntl.h>
#include <liburing.h>
#include <sched.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>

#include "base/fork.hpp"

namespace engram {
namespace {

/// Reads in flight for each thread.
constexpr unsigned kDepth = 256;

/// Whether the page cache had the bytes.
bool read_without_waiting(const FileRead& read) {
  const iovec to{read.to, static_cast<size_t>(read.bytes)};
  return preadv2(read.file->descriptor(), &to, 1, read.offset, RWF_NOWAIT) == read.bytes;
}

/// Asks for each read well before it waits for that. Skips those of size 0.
std::exception_ptr read_ahead(std::span<FileRead> reads) {
  std::exception_ptr error;
  size_t asked = 0;
  for (size_t i = 0; i < reads.size(); ++i) {
    for (; asked < std::min(reads.size(), i + kDepth); ++asked) {
      FileRead& next = reads[asked];
      if (next.bytes == 0 || read_without_waiting(next)) {
        next.bytes = 0;
      } else {
        posix_fadvise(next.file->descriptor(), next.offset, next.bytes, POSIX_FADV_WILLNEED);
      }
    }
    try {
      reads[i].file->read(reads[i].to, reads[i].offset, reads[i].bytes);
    } catch (const std::exception&) {
      reads[i].failed = true;
      if (!error) error = std::current_exception();
    }
  }
  return error;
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
}

// A forked child shares its parent's ring, and so must not use it.
void BatchReader::open_ring() {
  if (generation_ == fork_generation()) return;
  generation_ = fork_generation();
  ring_.reset();
  auto ring = std::make_unique<io_uring>();
  if (io_uring_queue_init(kDepth, ring.get(), 0) == 0) ring_.reset(ring.release());
}

void BatchReader::read_by_ring(std::span<FileRead> reads) {
  io_uring* ring = ring_.get();
  unsigned in_flight = 0;
  for (size_t next = 0; next < reads.size() || in_flight > 0; in_flight -= reap(ring)) {
    for (; next < reads.size() && in_flight < kDepth; ++next, ++in_flight) {
      FileRead& read = reads[next];
      io_uring_sqe* entry = io_uring_get_sqe(ring);
      io_uring_prep_read(entry, read.file->descriptor(), read.to, read.bytes, read.offset);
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

// What the ring left undone, for whatever reason, is read again the plain way, which names errors.
std::exception_ptr BatchReader::read(std::span<FileRead> reads) {
  if (reads.empty()) return nullptr;
  open_ring();
  if (ring_) read_by_ring(reads);
  return read_ahead(reads);
}

}  // namespace engram
