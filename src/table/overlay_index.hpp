// An overlay as kernels read it: one block of memory that never changes.
//
//   entries  2^bits of 16 bytes      a hash table with linear probing, at most half full
//   filter   2^(bits - 2) words      a blocked Bloom filter: a row sets four bits of one word
//   values   [rows, width] float32
//
// Nearly every row of a lookup is not in the overlay. The filter says so with one load, from an
// array that is an eighth of the entries and so stays in the L2 cache.
// shaders/table/overlay.wgsl is the twin.
#pragma once

#include "base/portable.hpp"

namespace engram {

struct alignas(16) OverlayEntry {
  int64_t id;  // negative in a free entry
  uint32_t row;
  uint32_t replaces;
};

/// What an overlay does to one row. Without values, nothing.
struct RowPatch {
  const float* values = nullptr;
  bool replaces = false;
};

struct OverlayIndex {
  static constexpr int kFewestBits = 4;
  static constexpr int kMostBits = 31;

  Address data;  // absent without an overlay
  int32_t bits = 0;

  ENGRAM_HD explicit operator bool() const { return static_cast<bool>(data); }

  /// On CUDA one word holds both, since allocations are aligned to more than any `bits`.
  uint64_t packed() const { return reinterpret_cast<uint64_t>(data.as<void>()) | bits; }
  static ENGRAM_HD OverlayIndex unpack(uint64_t word) {
    return {{bit_cast<void*>(word & ~uint64_t{kMostBits})}, static_cast<int32_t>(word & kMostBits)};
  }

  ENGRAM_HD int64_t filter_offset() const { return int64_t{sizeof(OverlayEntry)} << bits; }
  ENGRAM_HD int64_t values_offset() const { return filter_offset() + (int64_t{2} << bits); }

  static ENGRAM_HD uint64_t hash(int64_t id) {
    return static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15;
  }
  ENGRAM_HD uint32_t first_entry(int64_t id) const { return hash(id) >> (64 - bits); }
  ENGRAM_HD uint32_t next_entry(uint32_t at) const { return (at + 1) & ((1U << bits) - 1); }

  ENGRAM_HD uint64_t* filter_word(int64_t id) const {
    return (data + filter_offset()).as<uint64_t>() + first_entry(id) / 4;
  }
  static ENGRAM_HD uint64_t filter_mask(int64_t id) {
    const uint64_t h = hash(id) ^ (hash(id) >> 29);
    constexpr uint64_t kOne = 1;
    return kOne << (h & 63) | kOne << (h >> 6 & 63) | kOne << (h >> 12 & 63) |
           kOne << (h >> 18 & 63);
  }

  /// `word` is *filter_word(id), which a caller may load long before.
  ENGRAM_HD RowPatch find(int64_t id, uint64_t word, int32_t width) const {
    if ((filter_mask(id) & ~word) != 0) return {};
    for (uint32_t at = first_entry(id);; at = next_entry(at)) {
      const OverlayEntry entry = data.as<const OverlayEntry>()[at];
      if (entry.id < 0) return {};
      if (entry.id != id) continue;
      return {(data + values_offset()).as<const float>() + int64_t{entry.row} * width,
              entry.replaces != 0};
    }
  }

  /// Changes a dequantized row in host memory.
  void apply(int64_t id, int32_t width, float* row) const {
    const RowPatch patch = find(id, *filter_word(id), width);
    if (patch.values == nullptr) return;
    for (int32_t i = 0; i < width; ++i) {
      row[i] = patch.replaces ? patch.values[i] : row[i] + patch.values[i];
    }
  }
};

/// A table's overlay, for one call.
struct OverlayView {
  OverlayIndex index;  // as it was when the call began; CUDA reads `current` in its place
  int64_t bytes = 0;
  Address current;  // OverlayIndex::packed() at the time that a kernel runs; absent for none
};

}  // namespace engram
