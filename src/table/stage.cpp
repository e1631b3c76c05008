#include "table/stage.hpp"

#include <sched.h>

#include <system_error>

namespace engram {
namespace {

// Each part costs the queue a round trip to the host.
constexpr int64_t kFewestRowsInPart = 16384;
constexpr int64_t kMostParts = 4;

}  // namespace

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
  if (table.reads_files() && is_queued()) failed_ = device_.allocate(sizeof(uint32_t));
  host_view_.shards.reserve(layout.blocks());
  device_view_.shards.reserve(layout.blocks());
}

BlockLayout Stage::layout_for(int64_t count) const {
  return {table_.format(), count, device_.max_buffer_bytes()};
}

int64_t Stage::parts_for(int64_t count) const {
  return clamp(count / kFewestRowsInPart, 1, kMostParts);
}

RowRequest Stage::gather(IntArray ids, int64_t count, Queue queue) {
  threads_ = queue.threads;
  device_.download_pinned(ids_.get(), ids.data, count * ids.element_bytes, queue);
  if (!is_queued()) {
    job_ = {ids.element_bytes, count};
    read_part(0);
    upload_blocks(count, queue);
  } else if (table_.reads_files() || queue.threads == 1) {
    device_.run_on_host(ids.element_bytes == 8 ? first_part<8, false> : first_part<4, false>,
                        &tickets_[count], queue);
    upload_blocks(count, queue);
  } else {
    queue_parts({ids.element_bytes, count, parts_for(count)}, queue);
  }
  layout_for(count).describe(device_view_, [&](int64_t b) { return address_of(blocks_[b]); });
  return {.view = &device_view_, .gathered = true, .failed = address_of(failed_)};
}

void Stage::upload_blocks(int64_t count, Queue queue) {
  const BlockLayout layout = layout_for(count);
  for (int64_t b = 0; b < layout.blocks(); ++b) {
    const Address from = address_of(host_rows_) + layout.offset(b);
    device_.upload_pinned(address_of(blocks_[b]), from.as<void>(), layout.bytes(b), queue);
  }
  if (failed_) device_.upload_pinned(address_of(failed_), host_failed_, sizeof(uint32_t), queue);
}

// CUDA's rows are one block.
void Stage::queue_parts(const Job& job, Queue queue) {
  const BlockLayout layout = layout_for(job.count);
  device_.run_on_host(job.id_bytes == 8 ? first_part<8, true> : first_part<4, true>,
                      &tickets_[job.count], queue);
  for (int64_t part = 0; part < job.parts; ++part) {
    if (part > 0) device_.run_on_host(next_part, this, queue);
    const int64_t first = job.first_row(part);
    for (int p = 0; p < kPlanes && layout.stride(p) > 0; ++p) {
      const int64_t at = layout.plane_offset(0, p) + first * layout.stride(p);
      device_.upload_pinned(address_of(blocks_[0]) + at, (address_of(host_rows_) + at).as<void>(),
                            (job.first_row(part + 1) - first) * layout.stride(p), queue);
    }
  }
}

void Stage::read_part(int64_t part) {
  const int64_t first = job_.first_row(part);
  layout_for(job_.count).describe(host_view_, address_of(host_rows_));
  host_view_.rows = job_.first_row(part + 1) - first;
  for (int p = 0; p < kPlanes; ++p) host_view_.shards[0][p].offset += first * host_view_.strides[p];
  table_.read(*reader_, {address_of(ids_) + first * job_.id_bytes, job_.id_bytes}, host_view_,
              threads_);
}

template <int32_t kIdBytes, bool kInParts>
void Stage::first_part(void* ticket) {
  Stage& stage = **static_cast<Stage**>(ticket);
  const int64_t count = static_cast<Stage**>(ticket) - stage.tickets_.data();
  stage.job_ = {kIdBytes, count, kInParts ? stage.parts_for(count) : 1};
  stage.parts_taken_ = 1;
  stage.parts_read_ = 1;
  stage.in_background_ = false;
  *stage.host_failed_ = 0;
  try {
    stage.read_part(0);
    if (stage.job_.parts == 1) return;
    stage.background_.start(read_later_parts, &stage);
    stage.in_background_ = true;
  } catch (const std::system_error&) {
    // The system allows no more threads, so each queued task reads its own part.
  } catch (...) {
    memset(stage.host_rows_.get(), 0, stage.layout_for(count).bytes());
    *stage.host_failed_ = 1;
    stage.table_.defer(std::current_exception());
  }
}

// Only memory is read in parts, which cannot fail.
void Stage::read_later_parts(void* context) {
  Stage& stage = *static_cast<Stage*>(context);
  for (int64_t part = 1; part < stage.job_.parts; ++part) {
    stage.read_part(part);
    ++stage.parts_read_;
  }
}

void Stage::next_part(void* context) {
  Stage& stage = *static_cast<Stage*>(context);
  const int64_t part = stage.parts_taken_++;
  if (!stage.in_background_) return stage.read_part(part);
  // The part is nearly there, and a sleeping thread wakes later than that.
  while (stage.parts_read_ <= part) sched_yield();
  if (part + 1 == stage.job_.parts) stage.background_.join();
}

}  // namespace engram
