#include "table/batch_reader.hpp"

#include <fcntl.h>
#include <liburing.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <functional>
#include <optional>

#include "base/descriptor_budget.hpp"
#include "base/fork.hpp"

namespace engram {
namespace {

/// Each ring is a file descriptor. Readers past this budget do without.
constinit DescriptorBudget ring_budget(8);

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

}  // namespace

BatchReader::BatchReader(size_t reads) {
  sorted_.reserve(reads);
  targets_.reserve(2 * reads);
  requests_.reserve(reads);
  open_ring();
}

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

void BatchReader::merge(std::span<FileRead> reads) {
  sorted_.clear();
  for (FileRead& read : reads) sorted_.push_back(&read);
  std::ranges::sort(sorted_, [](const FileRead* a, const FileRead* b) {
    return a->file == b->file ? a->offset < b->offset : std::less()(a->file, b->file);
  });
  requests_.clear();
  targets_.clear();
  targets_.reserve(2 * reads.size());  // so that the requests' spans stay valid
  for (size_t i = 0; i < sorted_.size();) {
    const size_t first = i;
    const size_t first_target = targets_.size();
    const FileRead& head = *sorted_[i];
    int64_t end = head.offset;
    for (; i < sorted_.size() && targets_.size() - first_target + 2 <= IOV_MAX; ++i) {
      const FileRead& next = *sorted_[i];
      if (next.file != head.file || next.offset < end) break;
      if (next.offset > end) {
        if (next.offset / kPageBytes != (end - 1) / kPageBytes) break;
        targets_.push_back({gap_.data(), static_cast<size_t>(next.offset - end)});
      }
      targets_.push_back({next.to, static_cast<size_t>(next.bytes)});
      end = next.offset + next.bytes;
    }
    requests_.push_back({std::span(sorted_).subspan(first, i - first),
                         std::span(targets_).subspan(first_target), end - head.offset});
  }
}

void BatchReader::read_by_ring(unsigned depth) {
  io_uring* ring = ring_.get();
  unsigned in_flight = 0;
  const auto reap = [&] {
    for (io_uring_cqe* done = nullptr; io_uring_peek_cqe(ring, &done) == 0; --in_flight) {
      auto* request = static_cast<Request*>(io_uring_cqe_get_data(done));
      request->ended = done->res == request->bytes;
      io_uring_cqe_seen(ring, done);
    }
  };
  for (size_t next = 0; next < requests_.size() || in_flight > 0; reap()) {
    for (; next < requests_.size() && in_flight < depth; ++next) {
      Request& request = requests_[next];
      const int descriptor = request.file().kept_descriptor();
      if (descriptor < 0) continue;
      ++in_flight;
      io_uring_sqe* entry = io_uring_get_sqe(ring);
      const std::span<iovec> to = request.targets;
      if (to.size() == 1) {
        io_uring_prep_read(entry, descriptor, to[0].iov_base, to[0].iov_len, request.offset());
      } else {
        io_uring_prep_readv(entry, descriptor, to.data(), to.size(), request.offset());
      }
      io_uring_sqe_set_data(entry, &request);
    }
    // Waiting for a quarter keeps the disk's queue long, and the next submission large.
    const int result =
        io_uring_submit_and_wait(ring, next < requests_.size() ? depth / 4 : in_flight);
    if (result >= 0 || result == -EINTR) continue;
    // The ring is given up, but not before the reads that the kernel took have ended.
    for (in_flight -= io_uring_sq_ready(ring); in_flight > 0; reap()) sched_yield();
    ring_.reset();
    return;
  }
}

// Takes the bytes from the page cache, or else has the kernel start to fetch them. A file system
// may refuse both, as FUSE and tmpfs do.
void BatchReader::start(std::span<Request> run) {
  std::optional<File::Handle> handle;
  std::exception_ptr left_to_finish;
  if (!attempt(left_to_finish, [&] { handle.emplace(run[0].file()); })) return;
  for (Request& request : run) {
    if (can_skip_wait_) {
      const ssize_t got =
          preadv2(handle->descriptor(), request.targets.data(),
                  static_cast<int>(request.targets.size()), request.offset(), RWF_NOWAIT);
      can_skip_wait_ = got >= 0 || errno == EAGAIN;
      request.ended = got == request.bytes;
    }
    if (request.ended) continue;
    posix_fadvise(handle->descriptor(), request.offset(), request.bytes, POSIX_FADV_WILLNEED);
  }
}

// A request that does not come whole is repeated read by read, which names the error, and fails
// only the reads that have one.
void BatchReader::finish(std::span<Request> run, std::exception_ptr& error) {
  std::optional<File::Handle> handle;
  const auto open = [&] {
    if (!handle) handle.emplace(run[0].file());
  };
  for (Request& request : run) {
    if (request.ended) continue;
    if (request.reads.size() > 1 && attempt(error, open) &&
        preadv(handle->descriptor(), request.targets.data(),
               static_cast<int>(request.targets.size()), request.offset()) == request.bytes) {
      continue;
    }
    for (FileRead* read : request.reads) {
      read->failed = !attempt(error, [&] {
        open();
        handle->read(read->to, read->offset, read->bytes);
      });
    }
  }
}

// Starts each read well before it waits for that.
void BatchReader::read_ahead(unsigned depth, std::exception_ptr& error) {
  std::erase_if(requests_, [](const Request& request) { return request.ended; });
  // Requests of one file, and so few that the disk's queue stays long while they are waited for.
  const auto run_at = [&](size_t first) {
    size_t end = first + 1;
    while (end < std::min<size_t>(requests_.size(), first + depth / 4) &&
           &requests_[end].file() == &requests_[first].file()) {
      ++end;
    }
    return std::span(requests_).subspan(first, end - first);
  };
  can_skip_wait_ = true;
  for (size_t done = 0, started = 0; done < requests_.size();) {
    while (started < std::min(requests_.size(), done + depth)) {
      const std::span<Request> run = run_at(started);
      start(run);
      started += run.size();
    }
    const std::span<Request> run = run_at(done);
    finish(run, error);
    done += run.size();
  }
}

void BatchReader::check_files(std::exception_ptr& error) const {
  const File* file = nullptr;
  bool unchanged = true;
  for (FileRead* read : sorted_) {
    if (read->file != file) {
      file = read->file;
      unchanged = attempt(error, [&] { File::Handle(*file).expect_unchanged(); });
    }
    read->failed |= !unchanged;
  }
}

// What the ring left undone, for whatever reason, is read again the plain way, which names errors.
std::exception_ptr BatchReader::read(std::span<FileRead> reads, unsigned depth) {
  if (reads.empty()) return nullptr;
  merge(reads);
  open_ring();
  if (ring_) read_by_ring(depth);
  std::exception_ptr error;
  read_ahead(depth, error);
  check_files(error);
  return error;
}

}  // namespace engram
