#include <algorithm>

#include "base/fork.hpp"
#include "base/threads.hpp"
#include "table/batch_reader.hpp"
#include "table/gatherer.hpp"
#include "table/layout.hpp"
#include "table/placements.hpp"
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
  }

  BatchReader reader;
  std::vector<Wanted> misses;
  std::vector<FileRead> reads;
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

class DiskReader final : public RowReader {
 public:
  DiskReader(const RowRange& range, RowCache& cache, WorkerPool& workers)
      : range_(range), cache_(cache), workers_(workers) {}

  void reserve(int64_t count) override {
    seen_.reserve(2 * count);
    distinct_.reserve(count);
    repeats_.reserve(count);
  }

  TableStats read(IntArray ids, const RowView& to, int threads) override {
    deduplicate(ids, to);
    threads = std::min(threads, kMostThreads);
    const int64_t count = std::ssize(distinct_);
    const int64_t piece = clamp(ceil_div(count, threads), kShortestPiece, kLongestPiece);
    std::atomic<int64_t> misses = 0;
    parallel_for(threads, ceil_div(count, piece), [&](int64_t task, int /*thread*/) {
      const auto rows = std::span(distinct_).subspan(task * piece);
      std::unique_ptr<Worker> worker = workers_.take();
      misses += fetch(rows.first(std::min(piece, std::ssize(rows))), to, *worker);
      workers_.give(std::move(worker));
    });
    for (const Repeat& repeat : repeats_) copy_row(to, repeat.index, to.row(repeat.first));

    const int64_t rows = count + std::ssize(repeats_);
    return {.rows = rows, .hits = rows - misses, .bytes_read = misses * row_bytes(to.format)};
  }

 private:
  struct Repeat {
    int64_t index;
    int64_t first;  // the index that has the same id
  };

  /// Sorts the ids into distinct_ and repeats_, and zeroes the rows that the range does not hold.
  void deduplicate(IntArray ids, const RowView& to) {
    const int64_t buckets = 2 * to.rows;
    seen_.assign(buckets, -1);
    distinct_.clear();
    repeats_.clear();
    for (int64_t i = 0; i < to.rows; ++i) {
      const int64_t id = ids[i];
      if (!range_.holds(id)) {
        zero_row(to, i);
        continue;
      }
      int64_t at = scatter(id, buckets);
      while (seen_[at] >= 0 && ids[seen_[at]] != id) at = at + 1 == buckets ? 0 : at + 1;
      if (seen_[at] >= 0) {
        repeats_.push_back({i, seen_[at]});
      } else {
        seen_[at] = i;
        distinct_.push_back({id, i});
      }
    }
  }

  /// Gives the number of rows that the cache did not have.
  int64_t fetch(std::span<const Wanted> rows, const RowView& to, Worker& worker) {
    worker.misses.clear();
    worker.reads.clear();
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const int64_t left = std::ssize(rows) - i;
      if (left > 2 * kLookAhead) cache_.prefetch_index(rows[i + 2 * kLookAhead].id);
      if (left > kLookAhead) cache_.prefetch_contents(rows[i + kLookAhead].id);
      if (cache_.find(rows[i].id, to, rows[i].index)) continue;
      worker.misses.push_back(rows[i]);
      plan_reads(rows[i], to, worker.reads);
    }
    if (const std::exception_ptr error = worker.reader.read(worker.reads))
      std::rethrow_exception(error);
    for (const Wanted& row : worker.misses) cache_.insert(row.id, to.row(row.index));
    return std::ssize(worker.misses);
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

  const RowRange& range_;
  RowCache& cache_;
  WorkerPool& workers_;
  std::vector<int64_t> seen_;  // a hash table of indices into the call's ids
  std::vector<Wanted> distinct_;
  std::vector<Repeat> repeats_;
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

class DiskTable final : public GatheringTable {
 public:
  DiskTable(const RowRange& range, Memory& device, const TableOptions& options)
      : GatheringTable(range, device),
        cache_(range.format(), cache_size(range, options)),
        workers_(std::min(options.threads, kMostThreads)) {
    // Rows are scattered, so the pages after one would be read for nothing.
    for (const auto& shard : range.stored().shards) {
      for (const Extent& extent : shard) {
        if (extent.file) extent.file->expect_random_reads();
      }
    }
  }

  const char* placement() const override { return "disk"; }
  const RowView* in_place(int64_t /*count*/) const override { return nullptr; }
  bool can_fail() const override { return true; }

  std::unique_ptr<RowReader> new_reader() override {
    return std::make_unique<DiskReader>(range(), cache_, workers_);
  }

  TableStats stats() const override {
    TableStats stats = GatheringTable::stats();
    stats.cached_bytes = cache_.cached_bytes();
    return stats;
  }

 private:
  RowCache cache_;
  WorkerPool workers_;
};

}  // namespace

std::unique_ptr<Table> disk_table(const RowRange& range, Memory& device,
                                  const TableOptions& options) {
  return std::make_unique<DiskTable>(range, device, options);
}

}  // namespace engram
