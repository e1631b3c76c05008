#include "table/overlay_slot.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.hpp"
#include "base/fork.hpp"

namespace engram {
namespace {

void fill(const OverlayIndex& index, const MergedOverlay& merged) {
  auto* entries = index.data.as<OverlayEntry>();
  std::fill_n(entries, size_t{1} << index.bits, OverlayEntry{-1});
  std::fill_n((index.data + index.filter_offset()).as<uint64_t>(), size_t{1} << (index.bits - 2),
              0);
  for (uint32_t row = 0; row < merged.ids.size(); ++row) {
    const int64_t id = merged.ids[row];
    uint32_t at = index.first_entry(id);
    while (entries[at].id >= 0) at = index.next_entry(at);
    entries[at] = {id, row, merged.replaces[row]};
    *index.filter_word(id) |= OverlayIndex::filter_mask(id);
  }
  std::ranges::copy(merged.values, (index.data + index.values_offset()).as<float>());
}

}  // namespace

OverlaySlot::OverlaySlot(Backend& device, TableIdentity table, Overlay own)
    : device_(device), table_(std::move(table)), own_(std::move(own)) {
  if (device.place().memory == ENGRAM_MEMORY_CUDA) word_ = device.allocate_zeros(sizeof(uint64_t));
}

std::shared_ptr<const OverlaySlot::Block> OverlaySlot::upload(const MergedOverlay& merged,
                                                              Queue queue) const {
  const auto needed = static_cast<int32_t>(std::bit_width(2 * merged.ids.size()));
  OverlayIndex index{{}, std::max(OverlayIndex::kFewestBits, needed)};
  const int64_t bytes = index.values_offset() + bytes_of(DType::kF32, std::ssize(merged.values));
  if (index.bits > OverlayIndex::kMostBits) {
    bad_value("overlay: it has {} rows, but must have fewer than 2^{}", merged.ids.size(),
              OverlayIndex::kMostBits - 1);
  }
  if (bytes > device_.max_buffer_bytes()) {
    bad_value("overlay: its {} rows take {} bytes, but a kernel on {} can read {}",
              merged.ids.size(), bytes, device_.name(), device_.max_buffer_bytes());
  }
  Buffer memory = allocate_host(bytes);
  index.data = address_of(memory);
  fill(index, merged);
  if (!device_.place().is_host()) {
    const Buffer filled = std::exchange(memory, device_.allocate(bytes));
    index.data = address_of(memory);
    device_.upload(index.data, filled.get(), bytes, queue);
    device_.wait(queue);  // the word must not lead another stream here too early
  }
  return std::make_shared<Block>(Block{memory, {index, bytes, address_of(word_)}});
}

std::shared_ptr<const OverlaySlot::Block> OverlaySlot::exchange(
    std::shared_ptr<const Block> block) {
  std::shared_ptr<const char*> obstacle;
  {
    const auto lock = brief_lock();
    if (block) obstacle = obstacle_.lock();
    if (!obstacle) {
      is_set_ = block != nullptr;
      return std::exchange(current_, std::move(block));
    }
  }
  bad_value(
      "overlay: a CUDA graph could not apply it, since {}; set an overlay before capturing, if "
      "only one without rows",
      *obstacle);
}

void OverlaySlot::set(std::span<const Overlay> overlays, Queue queue) {
  if (device_.is_capturing(queue)) bad_value("overlay: it cannot change during a capture");
  std::shared_ptr<const Block> block;
  if (!overlays.empty() || !own_.parts.empty()) {
    block = upload(merge_overlays(table_, own_, overlays), queue);
  }
  if (!word_) {
    exchange(block);
    return;
  }
  const std::lock_guard lock(changing_);
  std::shared_ptr<const Block> before = exchange(block);
  if (!before && !block) return;
  std::swap(before, retired_);
  const uint64_t word = block ? block->view.index.packed() : 0;
  device_.upload(address_of(word_), &word, sizeof word, queue);
  device_.wait(queue);
}

OverlaySlot::Use OverlaySlot::use(const Lease& lease, const char* obstacle) const {
  if (!is_set_ && !lease.is_captured()) return {};
  const bool obstructs = obstacle != nullptr && lease.is_captured();
  auto token = obstructs ? std::make_shared<const char*>(obstacle) : nullptr;
  {
    const auto lock = brief_lock();
    if (current_) return {current_->view, current_};
    if (!lease.is_captured()) return {};
    if (!obstructs) return {{.current = address_of(word_)}};
    if (auto earlier = obstacle_.lock()) token = std::move(earlier);
    obstacle_ = token;
  }
  lease.keep(token);
  return {};
}

}  // namespace engram
