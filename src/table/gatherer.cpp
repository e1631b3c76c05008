#include "table/gatherer.hpp"

#include <atomic>
#include <chrono>
#include <utility>

#include "core/fork.hpp"
#include "table/layout.hpp"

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

/// The buffers through which up to `capacity` rows reach a GPU: the ids come down, the host gathers
/// into pinned memory, and one copy for each block takes the rows over.
class Stage {
 public:
  Stage(GatheringTable& table, int64_t capacity)
      : table_(table),
        device_(table.device()),
        reader_(table.new_reader()),
        tickets_(capacity + 1, this) {
    const BlockLayout layout = layout_for(capacity);
    reader_->reserve(capacity);
    ids_ = device_.allocate_pinned(capacity * int64_t{sizeof(int64_t)});
    // The flag follows the rows.
    host_rows_ = device_.allocate_pinned(layout.bytes() + int64_t{sizeof(uint32_t)});
    host_failed_ = (address_of(host_rows_) + layout.bytes()).as<uint32_t>();
    for (int64_t b = 0; b < layout.blocks(); ++b) {
      blocks_.push_back(device_.allocate(layout.bytes(b)));
    }
    if (table.can_fail() && is_queued()) failed_ = device_.allocate(sizeof(uint32_t));
    host_view_.shards.reserve(layout.blocks());
    device_view_.shards.reserve(layout.blocks());
  }
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  int64_t capacity() const { return std::ssize(tickets_) - 1; }

  RowRequest gather(IntArray ids, int64_t count, Queue queue) {
    device_.download_pinned(ids_.get(), ids.data, count * ids.element_bytes, queue);
    if (is_queued()) {
      threads_ = queue.threads;
      device_.run_on_host(ids.element_bytes == 8 ? run<8> : run<4>, &tickets_[count], queue);
    } else {
      read(ids.element_bytes, count, queue.threads);
    }
    const BlockLayout layout = layout_for(count);
    for (int64_t b = 0; b < layout.blocks(); ++b) {
      device_.upload_pinned(address_of(blocks_[b]),
                            (address_of(host_rows_) + layout.offset(b)).as<void>(), layout.bytes(b),
                            queue);
    }
    if (failed_) device_.upload_pinned(address_of(failed_), host_failed_, sizeof(uint32_t), queue);
    layout.describe(device_view_, [&](int64_t b) { return address_of(blocks_[b]); });
    return {.view = &device_view_, .gathered = true, .failed = address_of(failed_)};
  }

 private:
  bool is_queued() const { return device_.place().memory == ENGRAM_MEMORY_CUDA; }

  BlockLayout layout_for(int64_t count) const {
    return {table_.format(), count, device_.max_buffer_bytes()};
  }

  void read(int32_t id_bytes, int64_t count, int threads) {
    layout_for(count).describe(host_view_, address_of(host_rows_));
    table_.read(*reader_, {address_of(ids_), id_bytes}, host_view_, threads);
  }

  template <int32_t kIdBytes>
  static void run(void* context) {
    auto* ticket = static_cast<Stage**>(context);
    Stage& stage = **ticket;
    const int64_t count = ticket - stage.tickets_.data();
    *stage.host_failed_ = 0;
    try {
      stage.read(kIdBytes, count, stage.threads_);
    } catch (...) {
      memset(stage.host_rows_.get(), 0, stage.layout_for(count).bytes());
      *stage.host_failed_ = 1;
      stage.table_.defer(std::current_exception());
    }
  }

  GatheringTable& table_;
  Memory& device_;
  std::unique_ptr<RowReader> reader_;
  // A queued task runs after later calls were made, and again in each replay of a graph, so its
  // context may never change. The task for n rows gets &tickets_[n], which says whose and how many.
  std::vector<Stage*> tickets_;
  std::atomic<int> threads_ = 1;
  RowView host_view_;    // belongs to the task
  RowView device_view_;  // belongs to the caller
  uint32_t* host_failed_ = nullptr;
  Buffer ids_;
  Buffer host_rows_;
  Buffer failed_;
  // Last, and so freed first: that waits for the copies, and with them for the tasks before them.
  std::vector<Buffer> blocks_;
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
