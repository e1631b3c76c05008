// What one thread holds of a table that is being converted.
#pragma once

#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/write/safetensors_writer.hpp"
#include "description/overlay.hpp"
#include "formats/quantize.hpp"
#include "formats/read_plane.hpp"

namespace engram {

/// Consecutive rows as they are stored.
struct RowBuffer {
  std::array<std::vector<uint8_t>, kPlanes> planes;
  std::array<int64_t, kPlanes> strides{};
  std::vector<uint8_t> joined;

  void resize(const RowFormat& format, int64_t rows) {
    for (int p = 0; p < kPlanes; ++p) {
      strides[p] = plane_bytes(format, p);
      planes[p].resize(rows * strides[p]);
    }
  }

  uint8_t* at(int plane, int64_t row) { return planes[plane].data() + row * strides[plane]; }

  template <class Row = RowBytes>
  Row row(int64_t i, int64_t id) {
    return {{at(kCodes, i), at(kScales, i), at(kBiases, i)}, id};
  }

  void read(const StoredMatrix& table, int64_t first, int64_t rows) {
    resize(table.format, rows);
    read_planes(table, first, rows, {at(kCodes, 0), at(kScales, 0), at(kBiases, 0)});
  }

  /// Into one tensor, with the planes of each row side by side.
  void write(const SafetensorsWriter& writer, const std::string& name, int64_t first) {
    const int64_t whole = strides[kCodes] + strides[kScales] + strides[kBiases];
    const int64_t rows = std::ssize(planes[kCodes]) / strides[kCodes];
    if (strides[kScales] == 0) {
      return writer.write(name, first * whole, at(kCodes, 0), rows * whole);
    }
    joined.resize(rows * whole);
    uint8_t* to = joined.data();
    for (int64_t i = 0; i < rows; ++i) {
      for (int p = 0; p < kPlanes; ++p) to = std::copy_n(at(p, i), strides[p], to);
    }
    writer.write(name, first * whole, joined.data(), rows * whole);
  }
};

/// Decoded rows are padded with zeros to a multiple of this, so that loops over them vectorise.
constexpr int kRowPadding = 8;

/// A format, and what decodes its rows.
struct Codec {
  RowFormat format;
  RowDecoder decoder;

  void decode(const RowBytes& row, std::vector<float>& out) const {
    out.resize(round_up(format.width, kRowPadding));
    decoder(format, row, out.data());
  }
};

inline float largest_of(const std::vector<float>& row) {
  return largest_magnitude(row.data(), static_cast<int>(row.size()));
}

/// The rows to be converted: the table's, with the overlay applied.
struct SourceRows {
  const StoredMatrix& table;
  const MergedOverlay& overlay;
  RowDecoder decoder;
};

struct RowReader {
  RowBuffer stored;
  int64_t first = 0;  // the id of its first row

  // Of the row that was decoded last.
  std::vector<float> values;
  float largest = 0;
  std::vector<float> change;  // what the overlay did to it; empty if nothing

  void read(const SourceRows& source, int64_t first_id, int64_t rows) {
    stored.read(source.table, first = first_id, rows);
  }

  /// Throws unless all of its values are finite.
  void decode(const SourceRows& source, int64_t id) {
    Codec{source.table.format, source.decoder}.decode(stored.row(id - first, id), values);
    change.clear();
    const MergedOverlay& overlay = source.overlay;
    const auto found = std::ranges::lower_bound(overlay.ids, id);
    if (found != overlay.ids.end() && *found == id) {
      const int64_t index = found - overlay.ids.begin();
      const int width = source.table.format.width;
      const float* given = &overlay.values[index * width];
      change = values;
      for (int i = 0; i < width; ++i) {
        values[i] = overlay.replaces[index] != 0 ? given[i] : values[i] + given[i];
        change[i] = values[i] - (std::isfinite(change[i]) ? change[i] : 0);
      }
    }
    largest = largest_of(values);
    if (!std::isfinite(largest)) bad_checkpoint("row {} of the table has a NaN or an infinity", id);
  }
};

}  // namespace engram
