// A table that stays in its files. A row comes from the first of these that has it: the cache of
// hot rows, an earlier row of the same call, the page cache through a mapping, a read.
#include <algorithm>
#include <atomic>
#include <list>
#include <tuple>

#include "base/fork.hpp"
#include "base/threads.hpp"
#include "table/advice_queue.hpp"
#include "table/layout.hpp"
#include "table/missing_rows.hpp"
#include "table/placement.hpp"
#include "table/room.hpp"
#include "table/row_cache.hpp"
#include "table/row_fetcher.hpp"

namespace engram {
namespace {

constexpr int64_t kDefaultCacheBytes = 256 << 20;
constexpr int kMostThreads = 16;

/// The reads that advice has in flight, and so the most that a lookup finds ahead of its own.
constexpr unsigned kAdviceDepth = 64;

/// The most rows that a thread looks for in memory together. Their sets of the cache should stay in
/// the core's own cache until the rows are offered, but each piece checks all files that it used.
int64_t most_copied_rows(const RowFiles& files) {
  return clamp(32 * std::ssize(files.files()), 512, RowFetcher::kMostRows);
}

/// They overwrite the first of `rows`.
std::span<WantedRow> without_failed(std::span<WantedRow> rows, const uint8_t* failed) {
  const auto has_failed = [&](const WantedRow& row) { return failed[row.index] != 0; };
  return {rows.begin(), std::ranges::remove_if(rows, has_failed).begin()};
}

/// What one thread needs for one piece.
struct Worker {
  explicit Worker(RowFiles& files) : fetcher(files) { rows.reserve(RowFetcher::kMostRows); }

  RowFetcher fetcher;
  std::vector<WantedRow> rows;
};

/// Each worker holds a file descriptor, so all calls and captured graphs draw on one pool.
class WorkerPool {
 public:
  WorkerPool(RowFiles& files, int count) : files_(files) {
    for (int i = 0; i < count; ++i) idle_.emplace_back(files_);
  }

  /// A worker whose job throws is not used again.
  void with_worker(FunctionRef<void(Worker&)> job) {
    std::list<Worker> taken;
    auto lock = brief_lock();
    if (!idle_.empty()) taken.splice(taken.end(), idle_, idle_.begin());
    lock.unlock();
    if (taken.empty()) taken.emplace_back(files_);
    job(taken.front());
    lock.lock();
    idle_.splice(idle_.begin(), taken);
  }

 private:
  RowFiles& files_;
  std::list<Worker> idle_;  // under brief_lock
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
        cache_(range.format(), cache_size(range, options)),
        files_(range.stored()),
        workers_(files_, std::min(options.threads, kMostThreads)),
        advice_([this](std::span<const int64_t> ids) { return follow_advice(ids); }) {}

  const char* name() const override { return "disk"; }
  const RowView* in_place(int64_t /*count*/) const override { return nullptr; }
  bool reads_can_fail() const override { return true; }
  int64_t read_scratch_bytes(int64_t count) const override {
    return MissingRows::scratch_bytes(count);
  }

  bool takes_advice() const override { return true; }
  void advise(IntArray ids, int64_t count) noexcept override { advice_.push(ids, count, held()); }

  TableStats stats() const override {
    TableStats stats = Placement::stats();
    stats.advice_pending = advice_.pending();  // first: once it is 0, the others are final
    stats.advice_read = advice_read_;
    stats.advice_dropped = advice_.dropped();
    stats.bytes_read += stats.advice_read * row_bytes(format());
    stats.cached_bytes = cache_.cached_bytes();
    return stats;
  }

 private:
  ReadResult read_rows(const RowRead& request) override {
    const int threads = std::min(request.threads, kMostThreads);
    const int64_t count = request.to.rows;
    MissingRows missing(request.ids, count, request.scratch, threads);
    std::atomic<int64_t> wanted = 0;
    std::atomic<int64_t> fetched = 0;
    const int64_t most = most_copied_rows(files_);
    for_each_piece(count, most, threads, [&](int64_t begin, int64_t end, Worker& worker) {
      worker.rows.clear();
      for (int64_t i = begin; i < end; ++i) {
        if (held().holds(request.ids[i])) worker.rows.push_back({request.ids[i], i});
      }
      const std::span<WantedRow> rows = missing.claim(cache_.copy_out(worker.rows, request.to));
      const size_t copied = worker.fetcher.copy_cached(rows, request.to);
      cache_.offer(rows.first(copied), request.to);
      missing.defer(rows.subspan(copied));
      wanted += std::ssize(worker.rows);
      fetched += std::ssize(rows);
    });
    const std::exception_ptr error = read_deferred(missing.take_deferred(), request, threads);
    missing.copy_repeats(request.to, request.failed, threads);
    return {{.rows = wanted, .hits = wanted - fetched, .bytes_read = fetched * row_bytes(format())},
            error};
  }

  std::exception_ptr read_deferred(std::span<WantedRow> rows, const RowRead& request, int threads) {
    if (rows.empty()) return nullptr;
    const AdviceQueue::Pause pause(advice_);
    std::atomic_flag has_error;
    std::exception_ptr first_error;
    const int64_t most = RowFetcher::kMostRows;
    for_each_piece(
        std::ssize(rows), most, threads, [&](int64_t begin, int64_t end, Worker& worker) {
          const std::span<WantedRow> piece = rows.subspan(begin, end - begin);
          const std::exception_ptr error = worker.fetcher.read(piece, request.to, request.failed);
          if (error && !has_error.test_and_set()) first_error = error;
          cache_.offer(without_failed(piece, request.failed), request.to);
        });
    return first_error;
  }

  /// The rows land in the page cache too, where they serve if the cache of rows has no room.
  int64_t follow_advice(std::span<const int64_t> ids) {
    std::vector<WantedRow> advised;
    for (const int64_t id : ids) advised.push_back({id, std::ssize(advised)});
    std::span<WantedRow> rows = cache_.pin(advised);
    std::ranges::sort(rows, {}, &WantedRow::id);
    rows = {rows.begin(), std::ranges::unique(rows, {}, &WantedRow::id).begin()};

    const BlockLayout layout(format(), std::ssize(ids));
    const Buffer bytes = allocate_host(layout.bytes());
    RowView view;
    layout.describe(view, address_of(bytes));
    std::vector<uint8_t> failed(ids.size());
    workers_.with_worker([&](Worker& worker) {
      std::ignore = worker.fetcher.read(rows, view, failed.data(), kAdviceDepth);
    });
    const std::span<const WantedRow> good = without_failed(rows, failed.data());
    cache_.insert_pinned(good, view);
    advice_read_ += std::ssize(good);
    return std::ssize(rows) - std::ssize(good);
  }

  void for_each_piece(int64_t rows, int64_t most, int threads,
                      FunctionRef<void(int64_t, int64_t, Worker&)> body) {
    const int64_t piece = clamp(ceil_div(rows, threads), kFewestPieceRows, most);
    parallel_for(threads, ceil_div(rows, piece), [&](int64_t task, int /*thread*/) {
      workers_.with_worker(
          [&](Worker& worker) { body(task * piece, std::min(rows, (task + 1) * piece), worker); });
    });
  }

  // Each member may refer to those above it.
  RowCache cache_;
  RowFiles files_;
  WorkerPool workers_;
  std::atomic<int64_t> advice_read_ = 0;
  AdviceQueue advice_;
};

}  // namespace

std::unique_ptr<Placement> place_on_disk(const RowRange& range, const TableOptions& options) {
  return std::make_unique<DiskTable>(range, options);
}

}  // namespace engram
