#include "runtime/saved_state.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <bit>

#include "base/error.hpp"

namespace engram {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 8> kMagic = {'E', 'N', 'G', 'R', 'A', 'M', 'S', 'T'};
constexpr uint32_t kVersion = 1;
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

/// The entries that follow the header, oldest first: an int32 token, the scales, the value.
struct Entries {
  Entries(const SlotKind& kind, DType value_type)
      : values(kind.layout.value_bytes > 0 ? kind.layer.shape.width : 0),
        value_offset(4 + kind.layout.scale_bytes),
        entry_bytes(value_offset + bytes_of(value_type, values)) {}

  int64_t at(int64_t entry) const { return int64_t{sizeof(SavedHeader)} + entry * entry_bytes; }
  int64_t file_bytes(int64_t entries) const { return at(entries) + kChecksumBytes; }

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
  if (header.version != kVersion) {
    bad_value("data: the format version is {}, but this release reads version {}", header.version,
              kVersion);
  }
  if (checksum_of(data) != load<uint64_t>(data.last(kChecksumBytes).data())) {
    bad_value("data: the saved state is damaged: its checksum does not fit its {} bytes",
              data.size());
  }
  if (header.fingerprint != kind.fingerprint) {
    bad_value("data: it was saved from another layer (fingerprint {:016x}; this one has {:016x})",
              header.fingerprint, kind.fingerprint);
  }
  const bool known_type =
      header.dtype == DType::kF32 || header.dtype == DType::kBf16 || header.dtype == DType::kF16;
  if (!known_type || header.entries != int64_t{history_of(kind.layout)} + header.allowance ||
      std::ssize(data) != Entries(kind, header.dtype).file_bytes(header.entries)) {
    bad_value("data: the saved state is damaged: {} entries of {} do not fit its {} bytes",
              header.entries, name_of(header.dtype), data.size());
  }
  return header;
}

}  // namespace

uint64_t fingerprint_of(const LayerDescription& description) {
  uint64_t fingerprint = 0;
  const auto add = [&](const auto& values) {
    const std::span bytes = std::as_bytes(std::span(values));
    if (!bytes.empty()) fingerprint = XXH64(bytes.data(), bytes.size(), fingerprint);
  };
  const LayerShape& shape = description.mixer.shape;
  add(std::array<int64_t, 7>{shape.streams, shape.width, shape.order, shape.heads_per_order,
                             shape.row_width, shape.conv_history(), description.hash.fill});
  add(description.hash.multipliers);
  add(description.hash.sizes);
  add(description.mixer.key_norm);
  add(description.mixer.query_norm);
  add(description.mixer.conv);
  // Two rows stand for the projection: reading it whole again would slow every load.
  std::vector<float> row(shape.embed_width());
  decode_rows(description.mixer.projection.front(), 0, 1, DType::kF32, row.data());
  add(row);
  const StoredMatrix& last = description.mixer.projection.back();
  decode_rows(last, last.rows - 1, 1, DType::kF32, row.data());
  add(row);
  return fingerprint;
}

int64_t max_saved_bytes(const SlotKind& kind) {
  return Entries(kind, kind.layer.dtype).file_bytes(kind.layout.length);
}

std::vector<uint8_t> save_slot(const SlotKind& kind, const uint8_t* slot) {
  const SlotLayout& layout = kind.layout;
  const SlotHeader ring = layout.header(slot);
  const uint32_t count = history_of(layout) + ring.allowance;
  const Entries entries(kind, kind.layer.dtype);
  std::vector<uint8_t> data(entries.file_bytes(count));
  store(data.data(),
        SavedHeader{kMagic, kVersion, kind.layer.dtype, kind.fingerprint, count, ring.allowance});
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
  const Entries entries(kind, header.dtype);
  std::vector<uint8_t> slot(layout.bytes());
  store(slot.data(), SlotHeader{0, std::min<uint32_t>(header.allowance, layout.max_rollback)});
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
