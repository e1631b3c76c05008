#include "table/stage.hpp"

namespace engram {

Stage::Stage(GatheringTable& table, int64_t capacity)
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

BlockLayout Stage::layout_for(int64_t count) const {
  return {table_.format(), count, device_.max_buffer_bytes()};
}

RowRequest Stage::gather(IntArray ids, int64_t count, Queue queue) {
  threads_ = queue.threads;
  device_.download_pinned(ids_.get(), ids.data, count * ids.element_bytes, queue);
  if (is_queued()) {
    device_.run_on_host(ids.element_bytes == 8 ? queued_read<8> : queued_read<4>, &tickets_[count],
                        queue);
  } else {
    read(ids.element_bytes, count);
  }
  const BlockLayout layout = layout_for(count);
  for (int64_t b = 0; b < layout.blocks(); ++b) {
    const Address from = address_of(host_rows_) + layout.offset(b);
    device_.upload_pinned(address_of(blocks_[b]), from.as<void>(), layout.bytes(b), queue);
  }
  if (failed_) device_.upload_pinned(address_of(failed_), host_failed_, sizeof(uint32_t), queue);
  layout.describe(device_view_, [&](int64_t b) { return address_of(blocks_[b]); });
  return {.view = &device_view_, .gathered = true, .failed = address_of(failed_)};
}

void Stage::read(int32_t id_bytes, int64_t count) {
  layout_for(count).describe(host_view_, address_of(host_rows_));
  table_.read(*reader_, {address_of(ids_), id_bytes}, host_view_, threads_);
}

template <int32_t kIdBytes>
void Stage::queued_read(void* ticket) {
  Stage& stage = **static_cast<Stage**>(ticket);
  const int64_t count = static_cast<Stage**>(ticket) - stage.tickets_.data();
  *stage.host_failed_ = 0;
  try {
    stage.read(kIdBytes, count);
  } catch (...) {
    memset(stage.host_rows_.get(), 0, stage.layout_for(count).bytes());
    *stage.host_failed_ = 1;
    stage.table_.defer(std::current_exception());
  }
}

}  // namespace engram
