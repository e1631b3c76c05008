#include "table/gather.hpp"

#include <algorithm>

#include "table/relay.hpp"

namespace engram {
namespace {

/// All that the host's part needs, by value: a graph runs it long after its call has returned.
struct HostRead {
  Placement* table;
  IntArray ids;
  RowView to;
  uint8_t* failed;
  void* scratch;
  int threads;

  std::exception_ptr run() const noexcept {
    const auto set_flags = [&](uint8_t flag) {
      if (table->reads_can_fail()) std::fill_n(failed, to.rows, flag);
    };
    set_flags(0);
    try {
      return table->read({ids, to, failed, scratch, threads});
    } catch (...) {
      set_flags(1);
      return std::current_exception();
    }
  }
};

}  // namespace

Gather::Gather(Placement& table, Memory& device, int64_t count, Scratch& scratch)
    : table_(table),
      device_(device),
      layout_(table.format(), count, device.max_buffer_bytes()),
      flag_bytes_(table.reads_can_fail() ? count : 0),
      read_scratch_(scratch.host(table.read_scratch_bytes(count)).as<void>()) {
  if (table.relay() != nullptr) {
    ticket_ = scratch.device(sizeof(RelayTicket));
    blocks_.push_back(scratch.device(layout_.bytes()));
    return;
  }
  host_rows_ = scratch.pinned(layout_.bytes() + flag_bytes_);
  if (device.place().is_host()) return;
  host_ids_ = scratch.pinned(bytes_of(DType::kI64, count));
  // Only a queued read has flags to send, and CUDA has one block, so they travel with the rows.
  if (device.place().memory != ENGRAM_MEMORY_CUDA) flag_bytes_ = 0;
  for (int64_t b = 0; b < layout_.blocks(); ++b) {
    blocks_.push_back(scratch.device(layout_.bytes(b) + flag_bytes_));
  }
}

RowSource Gather::run(IntArray ids, Faults& faults, Queue queue) {
  RowSource source{RowSource::Kind::kGathered, &view_, table_.held(), ids};
  if (Relay* relay = table_.relay()) {
    layout_.describe(view_, blocks_[0]);
    relay->gather(ids, view_, ticket_, queue);
    return source;
  }
  const bool on_host = blocks_.empty();
  HostRead read{&table_,       ids,          {}, (host_rows_ + layout_.bytes()).as<uint8_t>(),
                read_scratch_, queue.threads};
  layout_.describe(read.to, host_rows_);
  if (!on_host) {
    read.ids.data = host_ids_;
    device_.download_pinned(host_ids_.as<void>(), ids.data, layout_.rows() * ids.element_bytes,
                            queue);
  }
  if (device_.place().memory == ENGRAM_MEMORY_CUDA) {
    device_.run_on_host(
        [read, &faults] {
          if (const std::exception_ptr error = read.run()) faults.defer(error);
        },
        queue);
  } else if (const std::exception_ptr error = read.run()) {
    std::rethrow_exception(error);
  }

  if (on_host) {
    view_ = std::move(read.to);
    return source;
  }
  for (int64_t b = 0; b < layout_.blocks(); ++b) {
    device_.upload_pinned(blocks_[b], (host_rows_ + layout_.offset(b)).as<void>(),
                          layout_.bytes(b) + flag_bytes_, queue);
  }
  if (flag_bytes_ > 0) source.failed = blocks_[0] + layout_.bytes();
  layout_.describe(view_, [&](int64_t b) { return blocks_[b]; });
  return source;
}

}  // namespace engram
