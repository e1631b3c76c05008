#include "mixer/saved_state.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <bit>

#include "base/error.hpp"

namespace engram {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 8> kMagic = {'E', 'N', 'G', 'R', 'A', 'M', 'S', 'T'};
constexpr uint32_t kVersion = 2;
constexpr int64_t kChecksumBytes = 8;

struct SavedHeader {
  std::array<char, 8> magic;
  uint32_t version;
  DType dtype;
  uint64_t fingerprint;
  uint32_t entries;
  uint32_t allowance;
};
static_assert(sizeof(SavedHeader) == 32);

/// From version 2 on, the header is followed by the tokens so far, or -1.
using SavedCount = int64_t;

/// The entries that follow the header, oldest first: an int32 token, the scales, the value.
struct Entries {
  Entries(const SlotKind& kind, DType value_type, uint32_t version = kVersion)
      : first(sizeof(SavedHeader) + (version >= 2 ? sizeof(SavedCount) : 0)),
        values(kind.layout.value_bytes > 0 ? kind.layer.shape.width : 0),
        value_offset(4 + kind.layout.scale_bytes),
        entry_bytes(value_offset + bytes_of(value_type, values)) {}

  int64_t at(int64_t entry) const { return first + entry * entry_bytes; }
  int64_t file_bytes(int64_t entries) const { return at(entries) + kChecksumBytes; }

  int64_t first;
  int64_t values;
  int64_t value_offset;
  int64_t entry_bytes;
};

int32_t history_of(const SlotLayout& layout) { return layout.length - layout.max_rollback; }

uint64_t checksum_of(std::span<const uint8_t> data) {
  return XXH64(data.data(), data.size() - kChecksumBytes, 0);
}

SavedHeader checked_header(const SlotKind& kind, std::span<const uint8_t> data) {
  if (data.size() < sizeof(SavedHeader) + kChecksumBytes ||
      load<SavedHeader>(data.data()).magic != kMagic) {
    bad_value("data: these {} bytes are no saved state, or one that is damaged", data.size());
  }
  const auto header = load<SavedHeader>(data.data());
  if (header.version < 1 || header.version > kVersion) {
    bad_value("data: the format version is {}, but this release reads versions 1 to {}",
              header.version, kVersion);
  }
  if (checksum_of(data) != load<uint64_t>(data.last(kChecksumBytes).data())) {
    bad_value("data: the saved state is damaged: its checksum does not fit its {} bytes",
              data.size());
  }
  const uint64_t ours =
      header.version == 1 ? kind.fingerprints.version1 : kind.fingerprints.version2;
  if (header.fingerprint != ours) {
    bad_value("data: it was saved from another layer (fingerprint {:016x}; this one has {:016x})",
              header.fingerprint, ours);
  }
  const bool known_type =
      header.dtype == DType::kF32 || header.dtype == DType::kBf16 || header.dtype == DType::kF16;
  if (!known_type || header.entries != int64_t{history_of(kind.layout)} + header.allowance ||
      std::ssize(data) != Entries(kind, header.dtype, header.version).file_bytes(header.entries)) {
    bad_value("data: the saved state is damaged: {} entries of {} do not fit its {} bytes",
              header.entries, name_of(header.dtype), data.size());
  }
  return header;
}

}  // namespace

int64_t max_saved_bytes(const SlotKind& kind) {
  return Entries(kind, kind.layer.dtype).file_bytes(kind.layout.length);
}

std::vector<uint8_t> save_slot(const SlotKind& kind, const uint8_t* slot) {
  const SlotLayout& layout = kind.layout;
  const SlotHeader ring = SlotLayout::header(slot);
  const std::vector<uint8_t> zeros(ring.is_blank() ? layout.bytes() : 0);
  if (ring.is_blank()) slot = zeros.data();
  const uint32_t count = history_of(layout) + ring.allowance;
  const Entries entries(kind, kind.layer.dtype);
  std::vector<uint8_t> data(entries.file_bytes(count));
  store(data.data(), SavedHeader{kMagic, kVersion, kind.layer.dtype, kind.fingerprints.version2,
                                 count, ring.allowance});
  store(data.data() + sizeof(SavedHeader),
        ring.count == kUnknownCount ? SavedCount{-1} : ring.count);
  for (int64_t i = 0; i < count; ++i) {
    const int32_t index = layout.index(ring.head, i - count);
    uint8_t* entry = data.data() + entries.at(i);
    store(entry, static_cast<int32_t>(SlotLayout::token(slot, index)));
    memcpy(entry + 4, slot + layout.scales_at(index), layout.scale_bytes);
    memcpy(entry + entries.value_offset, slot + layout.value_at(index), layout.value_bytes);
  }
  store(data.data() + entries.at(count), checksum_of(data));
  return data;
}

std::vector<uint8_t> restore_slot(const SlotKind& kind, std::span<const uint8_t> data) {
  const SavedHeader header = checked_header(kind, data);
  const SlotLayout& layout = kind.layout;
  const Entries entries(kind, header.dtype, header.version);
  std::vector<uint8_t> slot(layout.bytes());
  const SavedCount count = header.version == 1 ? -1 : load<SavedCount>(&data[sizeof(SavedHeader)]);
  if (count != -1 && (count < header.allowance || count >= kUnknownCount)) {
    bad_value("data: the saved state is damaged: it has {} tokens, and may forget {}", count,
              header.allowance);
  }
  store(slot.data(),
        SlotHeader{0, static_cast<uint16_t>(clamp(header.allowance, 0, layout.max_rollback)),
                   static_cast<uint32_t>(count == -1 ? kUnknownCount : count), layout.tag});
  for (int64_t back = 1; back <= std::min<int64_t>(header.entries, layout.length); ++back) {
    const int32_t index = layout.index(0, -back);
    const uint8_t* entry = data.data() + entries.at(header.entries - back);
    SlotLayout::set_token(slot.data(), index, load<int32_t>(entry));
    memcpy(slot.data() + layout.scales_at(index), entry + 4, layout.scale_bytes);
    for (int64_t d = 0; d < entries.values; ++d) {
      store_float(kind.layer.dtype, slot.data() + layout.value_at(index), d,
                  load_float(header.dtype, entry + entries.value_offset, d));
    }
  }
  return slot;
}

}  // namespace engram
