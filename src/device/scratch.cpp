#include "device/scratch.hpp"

#include <algorithm>

namespace engram {

void Arena::add(int64_t bytes) {
  blocks_.reserve(blocks_.size() + 1);
  Buffer buffer;
  switch (kind_) {
    case Kind::kDevice: buffer = memory_.allocate(bytes); break;
    case Kind::kHost: buffer = allocate_host(bytes); break;
    case Kind::kPinned: buffer = memory_.allocate_pinned(bytes); break;
  }
  blocks_.push_back({buffer, address_of(buffer), bytes});
}

void Arena::begin_with(int64_t bytes) {
  if (bytes == 0) return;
  planned_bytes_ = std::min(bytes, memory_.max_buffer_bytes());
  add(planned_bytes_);
}

const Arena::Block& Arena::block(size_t index, int64_t bytes) {
  constexpr int64_t kSmallestBlock = 4096;
  if (index == blocks_.size()) {
    // At least as large as those added before it, so that rising sizes add few blocks.
    const int64_t size = std::max(
        bytes, std::min(std::max(added_bytes_, kSmallestBlock), memory_.max_buffer_bytes()));
    add(size);
    added_bytes_ += size;
  }
  return blocks_[index];
}

Address Scratch::take(Cursor& cursor, Arena Arenas::*arena, int64_t bytes) {
  bytes = round_up(bytes, kScratchAlignment);
  cursor.taken += bytes;
  if (arenas_ == nullptr || bytes == 0) return {};
  for (;; ++cursor.block, cursor.offset = 0) {
    const Arena::Block& block = (arenas_->*arena).block(cursor.block, bytes);
    if (bytes > block.bytes - cursor.offset) continue;
    cursor.offset += bytes;
    return block.data + (cursor.offset - bytes);
  }
}

}  // namespace engram
