#include "checkpoint/write/requantize.hpp"

#include <algorithm>
#include <numeric>

#include "base/error.hpp"
#include "checkpoint/write/pieces.hpp"
#include "formats/encoding.hpp"
#include "formats/quantize.hpp"
#include "formats/read_plane.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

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

/// Kept in several parts, so that the compiler may vectorise. Rows are padded to a multiple of
/// them.
struct SumOfSquares {
  static constexpr int kParts = 8;

  std::array<double, kParts> parts{};

  void add(const std::vector<float>& values) {
    for (size_t i = 0; i < values.size(); i += kParts) {
      for (int k = 0; k < kParts; ++k) parts[k] += double{values[i + k]} * values[i + k];
    }
  }

  double total() const { return std::accumulate(parts.begin(), parts.end(), 0.0); }
};

/// A format, and what decodes its rows.
struct Codec {
  RowFormat format;
  RowDecoder decoder;

  void decode(const RowBytes& row, std::vector<float>& out) const {
    out.resize(round_up(format.width, SumOfSquares::kParts));  // the padding stays zero
    decoder(format, row, out.data());
  }
};

float largest_of(const std::vector<float>& row) {
  return largest_magnitude(row.data(), static_cast<int>(row.size()));
}

/// One thread's buffers, and what it has measured.
struct alignas(128) Worker {
  RowBuffer source;
  RowBuffer target;
  std::vector<float> values;
  std::vector<float> change;
  std::vector<float> error;

  float largest = 0;
  float largest_error = 0;
  SumOfSquares of_values, of_errors, of_changes, of_changed_errors;

  /// Decodes one row of `source` into `values`. `id` is its number in the table. Gives whether the
  /// overlay has it, and then leaves the difference in `change`.
  bool decode(const Codec& codec, const MergedOverlay& overlay, int64_t row, int64_t id) {
    codec.decode(source.row(row, id), values);
    const auto found = std::ranges::lower_bound(overlay.ids, id);
    const bool changes = found != overlay.ids.end() && *found == id;
    if (changes) {
      const int64_t index = found - overlay.ids.begin();
      const float* given = &overlay.values[index * codec.format.width];
      change = values;
      for (int i = 0; i < codec.format.width; ++i) {
        values[i] = overlay.replaces[index] != 0 ? given[i] : values[i] + given[i];
        change[i] = values[i] - (std::isfinite(change[i]) ? change[i] : 0);
      }
    }
    const float top = largest_of(values);
    if (!std::isfinite(top)) bad_checkpoint("row {} of the table has a NaN or an infinity", id);
    largest = std::max(largest, top);
    return changes;
  }

  /// Encodes `values` into one row of `to`, and measures what that lost.
  void encode(const Codec& codec, RowBuffer& to, int64_t row, int64_t id) {
    entry_of(codec.format.encoding)
        .encode(codec.format, values.data(), to.row<WritableRow>(row, id));
    codec.decode(to.row(row, id), error);
    for (size_t i = 0; i < error.size(); ++i) error[i] -= values[i];
    const float top = largest_of(error);
    if (!std::isfinite(top)) {
      bad_value("row {} has a value of magnitude {}, which {} cannot hold", id, largest_of(values),
                name_of(codec.format));
    }
    largest_error = std::max(largest_error, top);
    of_errors.add(error);
  }
};

/// Whether a tensor scale that is given already leaves no value to be clipped.
bool holds(const RowFormat& format, float magnitude) {
  const float top = entry_of(format.encoding).largest_value(format);
  return top == 0 || magnitude <= top * format.scale;
}

/// The passes over the table.
class Passes {
 public:
  Passes(const Requantizing& job, RowFormat& format)
      : job_(job),
        source_{job.table.format, job.decoder_of(job.table.format.encoding)},
        format_(format),
        scans_(job.table_type && has_tensor_scale(format)),
        pieces_(job.progress, job.table.rows * (scans_ ? 2 : 1), row_bytes(job.table.format)) {}

  ConvertReport write(const SafetensorsWriter& writer, const std::string& name) {
    if (scans_) fit_scale();
    const Codec target{format_, job_.decoder_of(format_.encoding)};
    const bool keeps = !job_.table_type;
    for_each_piece([&](Worker& worker, int64_t first, int64_t rows) {
      RowBuffer& out = keeps ? worker.source : worker.target;
      out.resize(format_, rows);
      if (!keeps || !job_.overlay.ids.empty()) {
        for (int64_t i = 0; i < rows; ++i) rewrite(worker, target, out, i, first + i);
      }
      out.write(writer, name, first);
    });
    return report();
  }

 private:
  /// Calls body(worker, first, rows) with those rows in the worker's `source`.
  void for_each_piece(FunctionRef<void(Worker&, int64_t, int64_t)> body) {
    const int64_t piece = ceil_div(1 << 18, format_.width);
    pieces_.run(job_.table.rows, piece, [&](int64_t first, int64_t rows, int index) {
      workers_[index].source.read(job_.table, first, rows);
      body(workers_[index], first, rows);
    });
  }

  void fit_scale() {
    for_each_piece([&](Worker& worker, int64_t first, int64_t rows) {
      for (int64_t i = 0; i < rows; ++i) worker.decode(source_, job_.overlay, i, first + i);
    });
    float largest = 0;
    for (const Worker& worker : workers_) largest = std::max(largest, worker.largest);
    fit_tensor_scale(format_, largest);
    // A source that is FP8 already keeps its scale, and so its codes.
    const RowFormat& old = source_.format;
    const bool same = format_.encoding == Encoding::kFp8 && old.encoding == Encoding::kFp8;
    if (same && old.scale > 0 && holds(old, largest)) format_.scale = old.scale;
  }

  void rewrite(Worker& worker, const Codec& target, RowBuffer& out, int64_t row, int64_t id) const {
    const bool changes = worker.decode(source_, job_.overlay, row, id);
    worker.of_values.add(worker.values);
    if (!job_.table_type) {
      if (!changes) return;
      if (const float top = largest_of(worker.values); !holds(format_, top)) {
        bad_value(
            "overlay: it gives row {} a value of magnitude {}, which the table's scale cannot "
            "hold; name a table_type, so that a new one is chosen",
            id, top);
      }
    }
    worker.encode(target, out, row, id);
    if (!changes) return;
    worker.of_changes.add(worker.change);
    worker.of_changed_errors.add(worker.error);
  }

  /// Of two L2 norms, over all workers.
  double ratio(SumOfSquares Worker::*errors, SumOfSquares Worker::*values) const {
    double above = 0;
    double below = 0;
    for (const Worker& worker : workers_) {
      above += (worker.*errors).total();
      below += (worker.*values).total();
    }
    return below > 0 ? std::sqrt(above / below) : 0;
  }

  ConvertReport report() const {
    return {
        .relative_error = ratio(&Worker::of_errors, &Worker::of_values),
        .max_error = std::ranges::max_element(workers_, {}, &Worker::largest_error)->largest_error,
        .source_table_bytes = job_.table.bytes(),
        .target_table_bytes = job_.table.rows * row_bytes(format_),
        .overlay_error = ratio(&Worker::of_changed_errors, &Worker::of_changes)};
  }

  const Requantizing& job_;
  Codec source_;
  RowFormat& format_;
  bool scans_;
  Pieces pieces_;
  std::vector<Worker> workers_{Pieces::kMaxWorkers};
};

}  // namespace

RowFormat Requantizing::target_format() const {
  if (table_type) return format_named(*table_type, table.format.width);
  if (!overlay.ids.empty() && !can_encode(table.format)) {
    bad_value("overlay: rows cannot be written in this table's {}; name a table_type",
              name_of(table.format));
  }
  return table.format;
}

ConvertReport Requantizing::write(const SafetensorsWriter& writer, const std::string& name,
                                  RowFormat& format) const {
  return Passes(*this, format).write(writer, name);
}

}  // namespace engram
