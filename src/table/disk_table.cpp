#include <algorithm>
#include <atomic>

#include "base/fork.hpp"
#include "base/threads.hpp"
#include "table/advice_queue.hpp"
#include "table/batch_reader.hpp"
#include "table/layout.hpp"
#include "table/placement.hpp"
#include "table/room.hpp"
#include "table/row_cache.hpp"

namespace engram {
namespace {

constexpr int64_t kDefaultCacheBytes = 256 << 20;

// The rows that one thread reads together: enough to be worth a thread, and to fill a disk's queue.
constexpr int64_t kShortestPiece = 256;
constexpr int64_t kLongestPiece = 4096;
constexpr int kMostThreads = 16;
constexpr int64_t kLookAhead = 8;

struct Wanted {
  int64_t id;
  int64_t index;  // in the call
};

/// What one thread needs for one piece.
struct Worker {
  Worker() {
    misses.reserve(kLongestPiece);
    reads.reserve(kLongestPiece * kPlanes);
    read_for.reserve(kLongestPiece * kPlanes);
  }

  BatchReader reader;
  std::vector<Wanted> misses;
  std::vector<FileRead> reads;
  std::vector<int64_t> read_for;  // the index of each read's row
};

/// Each worker holds a file descriptor, so all calls and captured graphs draw on one pool.
class WorkerPool {
 public:
  explicit WorkerPool(int count) {
    for (int i = 0; i < count; ++i) give(std::make_unique<Worker>());
  }

  std::unique_ptr<Worker> take() {
    auto lock = brief_lock();
    if (idle_.empty()) {
      lock.unlock();
      return std::make_unique<Worker>();
    }
    std::unique_ptr<Worker> worker = std::move(idle_.back());
    idle_.pop_back();
    return worker;
  }

  void give(std::unique_ptr<Worker> worker) {
    const auto lock = brief_lock();
    idle_.push_back(std::move(worker));
  }

 private:
  std::vector<std::unique_ptr<Worker>> idle_;
};

struct Repeat {
  int64_t index;
  int64_t first;  // the index that has the same id
};

/// A call's rows that the table holds, sorted by whether their id came before.
class DistinctRows {
 public:
  static int64_t scratch_bytes(int64_t count) {
    return count * int64_t{2 * sizeof(int64_t) + sizeof(Wanted) + sizeof(Repeat)};
  }

  DistinctRows(const RowRead& read, const HeldRows& held) {
    const int64_t count = read.to.rows;
    const int64_t buckets = 2 * count;
    auto* seen = static_cast<int64_t*>(read.scratch);  // a hash table of indices into the ids
    distinct_ = reinterpret_cast<Wanted*>(seen + buckets);
    repeats_ = reinterpret_cast<Repeat*>(distinct_ + count);
    std::fill_n(seen, buckets, -1);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = read.ids[i];
      if (!held.holds(id)) continue;
      int64_t at = scatter(id, buckets);
      while (seen[at] >= 0 && read.ids[seen[at]] != id) at = at + 1 == buckets ? 0 : at + 1;
      if (seen[at] >= 0) {
        repeats_[repeat_count_++] = {i, seen[at]};
      } else {
        seen[at] = i;
        distinct_[distinct_count_++] = {id, i};
      }
    }
  }

  std::span<const Wanted> distinct() const { return {distinct_, distinct_count_}; }
  std::span<const Repeat> repeats() const { return {repeats_, repeat_count_}; }

 private:
  Wanted* distinct_;
  Repeat* repeats_;
  size_t distinct_count_ = 0;
  size_t repeat_count_ = 0;
};

int64_t cache_size(const RowRange& range, const TableOptions& options) {
  const int64_t useful = RowCache::useful_bytes(range.format(), range.rows());
  const int64_t available = available_host_bytes();
  if (options.cache_bytes == 0) return std::min({kDefaultCacheBytes, useful, available / 4});
  const int64_t bytes = clamp(options.cache_bytes, 0, useful);
  if (bytes > available) {
    fail(ENGRAM_ERROR_MEMORY, "cache_bytes: {} is more than the {} bytes of host memory available",
         options.cache_bytes, available);
  }
  return bytes;
}

class DiskTable final : public Placement {
 public:
  DiskTable(const RowRange& range, const TableOptions& options)
      : Placement(range),
        range_(range),
        cache_(range.format(), cache_size(range, options)),
        workers_(std::min(options.threads, kMostThreads)),
        advice_([this](std::span<const int64_t> ids) { return read_ahead(ids); }) {
    // Rows are scattered, so the pages after one would be read for nothing.
    for (const auto& shard : range.stored().shards) {
      for (const Extent& extent : shard) {
        if (extent.file) extent.file->expect_random_reads();
      }
    }
  }

  const char* name() const override { return "disk"; }
  const RowView* in_place(int64_t /*count*/) const override { return nullptr; }
  bool reads_can_fail() const override { return true; }
  int64_t read_scratch_bytes(int64_t count) const override {
    return DistinctRows::scratch_bytes(count);
  }

  TableStats stats() const override {
    TableStats stats = Placement::stats();
    stats.advice_pending = advice_.pending();  // first: once it is 0, the others are final
    stats.advice_read = advice_read_;
    stats.advice_dropped = advice_.dropped();
    stats.bytes_read += stats.advice_read * row_bytes(format());
    stats.cached_bytes = cache_.cached_bytes();
    return stats;
  }

  bool takes_advice() const override { return true; }
  void advise(IntArray ids, int64_t count) noexcept override { advice_.push(ids, count, held()); }

 private:
  int64_t read_ahead(std::span<const int64_t> ids) {
    const BlockLayout layout(format(), std::ssize(ids));
    const Buffer rows = allocate_host(layout.bytes());
    const Buffer scratch = allocate_host(read_scratch_bytes(std::ssize(ids)));
    std::vector<uint8_t> failed(ids.size());
    RowView to;
    layout.describe(to, address_of(rows));
    const IntArray array{{const_cast<int64_t*>(ids.data())}, sizeof(int64_t)};
    const TableStats added = read_rows({array, to, failed.data(), scratch.get(), 1}).added;
    const int64_t failures = std::ranges::count(failed, 1);
    advice_read_ += std::max<int64_t>(0, added.rows - added.hits - failures);
    return failures;
  }

  ReadResult read_rows(const RowRead& request) override {
    const DistinctRows rows(request, held());
    const int threads = std::min(request.threads, kMostThreads);
    const int64_t count = std::ssize(rows.distinct());
    const int64_t piece = clamp(ceil_div(count, threads), kShortestPiece, kLongestPiece);
    std::atomic<int64_t> misses = 0;
    std::atomic_flag has_error;
    std::exception_ptr first_error;
    parallel_for(threads, ceil_div(count, piece), [&](int64_t task, int /*thread*/) {
      const auto rest = rows.distinct().subspan(task * piece);
      std::unique_ptr<Worker> worker = workers_.take();
      const std::exception_ptr error =
          fetch(rest.first(std::min(piece, std::ssize(rest))), request, *worker);
      if (error && !has_error.test_and_set()) first_error = error;
      misses += std::ssize(worker->misses);
      workers_.give(std::move(worker));
    });
    for (const Repeat& repeat : rows.repeats()) {
      copy_row(request.to, repeat.index, request.to.row(repeat.first));
      request.failed[repeat.index] = request.failed[repeat.first];
    }
    const int64_t all = count + std::ssize(rows.repeats());
    return {{.rows = all, .hits = all - misses, .bytes_read = misses * row_bytes(format())},
            first_error};
  }

  /// Leaves the rows that the cache did not have in the worker.
  std::exception_ptr fetch(std::span<const Wanted> rows, const RowRead& request, Worker& worker) {
    worker.misses.clear();
    worker.reads.clear();
    worker.read_for.clear();
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const int64_t left = std::ssize(rows) - i;
      if (left > 2 * kLookAhead) cache_.prefetch_index(rows[i + 2 * kLookAhead].id);
      if (left > kLookAhead) cache_.prefetch_contents(rows[i + kLookAhead].id);
      if (cache_.find(rows[i].id, request.to, rows[i].index)) continue;
      worker.misses.push_back(rows[i]);
      plan_reads(rows[i], request.to, worker.reads);
      worker.read_for.resize(worker.reads.size(), rows[i].index);
    }
    std::exception_ptr error = worker.reader.read(worker.reads);
    for (size_t i = 0; error && i < worker.reads.size(); ++i) {
      if (worker.reads[i].failed) request.failed[worker.read_for[i]] = 1;
    }
    for (const Wanted& row : worker.misses) {
      if (request.failed[row.index] == 0) cache_.insert(row.id, request.to.row(row.index));
    }
    return error;
  }

  void plan_reads(const Wanted& row, const RowView& to, std::vector<FileRead>& reads) const {
    const StoredMatrix& stored = range_.stored();
    const ShardSpot spot = stored.locate(row.id);
    const auto& shard = stored.shards[spot.shard];
    const RowBytes target = to.row(row.index);
    for (int p = 0; p < kPlanes && to.strides[p] > 0; ++p) {
      auto* bytes = const_cast<uint8_t*>(target.plane[p]);
      if (shard[p].file) {
        const int64_t offset = shard[p].data.offset + spot.local * to.strides[p];
        reads.push_back({shard[p].file.get(), offset, to.strides[p], bytes});
      } else {
        range_.read(p, row.id, 1, bytes);
      }
    }
  }

  RowRange range_;
  RowCache cache_;
  WorkerPool workers_;
  std::atomic<int64_t> advice_read_ = 0;
  AdviceQueue advice_;  // last: its thread uses the above
};

}  // namespace

std::unique_ptr<Placement> place_on_disk(const RowRange& range, const TableOptions& options) {
  return std::make_unique<DiskTable>(range, options);
}

}  // namespace engram
