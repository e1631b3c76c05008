#include "table/gatherer.hpp"

#include <chrono>
#include <utility>

#include "base/fork.hpp"
#include "table/layout.hpp"
#include "table/stage.hpp"

namespace engram {
namespace {

/// For a device that computes in host memory: the rows are read at once, to where it uses them.
class HostGatherer final : public Gatherer {
 public:
  explicit HostGatherer(GatheringTable& table) : table_(table), reader_(table.new_reader()) {}

  void reserve(int64_t count) override {
    const BlockLayout layout(table_.format(), count);
    layout.describe(view_, rows_.reserve_host(layout.bytes()));
    reader_->reserve(count);
  }

  RowRequest gather(IntArray ids, int64_t count, Queue queue) override {
    reserve(count);
    table_.read(*reader_, ids, view_, queue.threads);
    return {.view = &view_, .gathered = true};
  }

 private:
  GatheringTable& table_;
  std::unique_ptr<RowReader> reader_;
  Scratch rows_;
  RowView view_;
};

class StagedGatherer final : public Gatherer {
 public:
  explicit StagedGatherer(GatheringTable& table) : table_(table) {}

  void reserve(int64_t count) override {
    const int64_t capacity = stage_ ? stage_->capacity() : 0;
    if (stage_ && count <= capacity) return;
    stage_.reset();  // first, so that the old and the new are never held together
    stage_ = std::make_unique<Stage>(table_, std::max(count, capacity + capacity / 4));
  }

  RowRequest gather(IntArray ids, int64_t count, Queue queue) override {
    reserve(count);
    return stage_->gather(ids, count, queue);
  }

 private:
  GatheringTable& table_;
  std::unique_ptr<Stage> stage_;
};

}  // namespace

std::unique_ptr<Gatherer> GatheringTable::new_gatherer() {
  if (device_.place().is_host()) return std::make_unique<HostGatherer>(*this);
  return std::make_unique<StagedGatherer>(*this);
}

void GatheringTable::read(RowReader& reader, IntArray ids, const RowView& to, int threads) {
  const auto start = std::chrono::steady_clock::now();
  const TableStats added = reader.read(ids, to, threads);
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
  const auto lock = brief_lock();
  totals_.rows += added.rows;
  totals_.hits += added.hits;
  totals_.bytes_read += added.bytes_read;
  totals_.seconds_waited += waited.count();
}

TableStats GatheringTable::stats() const {
  const auto lock = brief_lock();
  return totals_;
}

void GatheringTable::defer(std::exception_ptr error) {
  const auto lock = brief_lock();
  if (!error_) error_ = std::move(error);
}

void GatheringTable::check() {
  auto lock = brief_lock();
  const std::exception_ptr error = std::exchange(error_, nullptr);
  lock.unlock();
  if (error) std::rethrow_exception(error);
}

}  // namespace engram
