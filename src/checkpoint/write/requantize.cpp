#include "checkpoint/write/requantize.hpp"

#include <numeric>

#include "checkpoint/write/trellis_encoder.hpp"
#include "formats/encoding.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

static_assert(Pieces::kMaxWorkers <= trellis::Search::kMostWorkers);

/// Kept in several parts, so that the compiler may vectorise.
struct SumOfSquares {
  std::array<double, kRowPadding> parts{};

  void add(const std::vector<float>& values) {
    for (size_t i = 0; i < values.size(); i += kRowPadding) {
      for (int k = 0; k < kRowPadding; ++k) parts[k] += double{values[i + k]} * values[i + k];
    }
  }

  double total() const { return std::accumulate(parts.begin(), parts.end(), 0.0); }
};

/// Whether a tensor scale that is given already leaves no value to be clipped.
bool holds(const RowFormat& format, float magnitude) {
  const float top = entry_of(format.encoding).largest_value(format);
  return top == 0 || magnitude <= top * format.scale;
}

double ratio_of_norms(double squares, double other_squares) {
  return other_squares > 0 ? std::sqrt(squares / other_squares) : 0;
}

}  // namespace

/// One thread's buffers, and what it has measured.
struct alignas(128) Requantizer::Worker {
  RowReader reader;
  TrellisBatch batch;
  RowBuffer requantized;
  RowBuffer* out = nullptr;  // that one; or the reader's, if most rows stay as they are
  std::vector<float> error;

  float largest_error = 0;
  SumOfSquares of_values, of_errors, of_changes, of_changed_errors;

  Losses added_to(const Losses& other) const {
    return {other.values + of_values.total(), other.errors + of_errors.total(),
            other.changes + of_changes.total(), other.changed_errors + of_changed_errors.total(),
            std::max<double>(other.largest_error, largest_error)};
  }
};

Requantizer::Requantizer(const StoredMatrix& table, const MergedOverlay& overlay,
                         const RequantizeOptions& options)
    : source_{table, overlay, options.decoder_of(table.format.encoding)},
      options_(options),
      target_{.format = table.format, .rows = table.rows, .constants = table.constants} {
  RowFormat& format = target_.format;
  if (options.table_type) {
    target_ = {format_named(*options.table_type, format.width), table.rows};
    if (format.encoding == Encoding::kExl3) search_ = options.new_search(format.bits, format.width);
  } else if (!overlay.ids.empty() && !can_encode(format)) {
    bad_value("overlay: rows cannot be written in this table's {}; name a table_type",
              name_of(format));
  }
  target_decoder_ = options.decoder_of(format.encoding);
}

/// What a row counts for in the progress of fit(). Beside a search, reading is little of the work.
int64_t Requantizer::fitting_bytes() const {
  const int64_t bytes = row_bytes(source_.table.format);
  if (searches()) return ceil_div(bytes, 32);
  return options_.table_type && has_tensor_scale(target_.format) ? bytes : 0;
}

void Requantizer::fit(std::vector<int64_t> head_offsets) {
  if (fitting_bytes() == 0) return;
  Pieces pieces(options_.progress, fitting_bytes(), 0,
                target_.rows * fitting_bytes() + source_.table.bytes());
  if (searches()) {
    if (head_offsets.empty() || !std::ranges::is_sorted(head_offsets)) head_offsets = {0};
    const Survey survey = survey_heads(source_, head_offsets, pieces);
    fingerprint_ = survey.fingerprint;
    return fit_trellis(target_, survey, head_offsets);
  }
  const float largest = find_largest_magnitude(source_, pieces);
  RowFormat& format = target_.format;
  fit_tensor_scale(format, largest);
  // A source that is FP8 already keeps its scale, and so its codes.
  const RowFormat& old = source_.table.format;
  const bool same = format.encoding == Encoding::kFp8 && old.encoding == Encoding::kFp8;
  if (same && old.scale > 0 && holds(old, largest)) format.scale = old.scale;
}

ConvertReport Requantizer::write(const SafetensorsWriter& writer, const std::string& name,
                                 Journal* journal) const {
  constexpr int64_t kMostValues = 1 << 25;  // in all workers' pieces together
  const int64_t width = target_.format.width;
  const int64_t piece = searches() ? clamp(kMostValues / 2 / width, 1, search_->batch_rows())
                                   : ceil_div(Pieces::kUsualValues, width);
  const Journal::Record before = journal != nullptr ? journal->last() : Journal::Record{};

  // The rows of an earlier attempt are no part of the total, so that the time left comes out right.
  const int64_t bytes = row_bytes(source_.table.format);
  const int64_t fitted = target_.rows * fitting_bytes();
  Pieces pieces(options_.progress, bytes, fitted, fitted + (target_.rows - before.rows) * bytes,
                static_cast<int>(clamp(kMostValues / (piece * width), 2, Pieces::kMaxWorkers)));
  std::vector<Worker> workers(Pieces::kMaxWorkers);
  Losses losses = before.losses;
  for (int64_t done = before.rows; done < target_.rows;) {
    const int64_t round = std::min(target_.rows - done, pieces.round_of(piece));
    pieces.run(round, piece, [&](int64_t first, int64_t rows, int index) {
      rewrite_piece(workers[index], index, done + first, rows);
      workers[index].out->write(writer, name, done + first);
    });
    done += round;
    losses = before.losses;
    for (const Worker& worker : workers) losses = worker.added_to(losses);
    if (journal != nullptr) journal->note(done, losses);
  }
  return {.relative_error = ratio_of_norms(losses.errors, losses.values),
          .max_error = losses.largest_error,
          .source_table_bytes = source_.table.bytes(),
          .target_table_bytes = target_.bytes(),
          .overlay_error = ratio_of_norms(losses.changed_errors, losses.changes)};
}

void Requantizer::rewrite_piece(Worker& worker, int index, int64_t first, int64_t rows) const {
  RowReader& reader = worker.reader;
  reader.read(source_, first, rows);
  worker.out = options_.table_type ? &worker.requantized : &reader.stored;
  if (!options_.table_type && source_.overlay.ids.empty()) return;
  worker.out->resize(target_.format, rows);
  if (searches()) {
    worker.batch.clear();
    for (int64_t id = first; id < first + rows; ++id) {
      reader.decode(source_, id);
      worker.batch.add(target_.format, reader.values.data(), id);
    }
    worker.batch.search(target_.format, *search_, index);
  }
  for (int64_t id = first; id < first + rows; ++id) rewrite_row(worker, id);
}

void Requantizer::rewrite_row(Worker& worker, int64_t id) const {
  RowReader& reader = worker.reader;
  const RowFormat& format = target_.format;
  reader.decode(source_, id);
  worker.of_values.add(reader.values);
  if (!options_.table_type && reader.change.empty()) return;
  if (!options_.table_type && !holds(format, reader.largest)) {
    bad_value(
        "overlay: it gives row {} a value of magnitude {}, which the table's scale cannot hold; "
        "name a table_type, so that a new one is chosen",
        id, reader.largest);
  }

  const int64_t row = id - reader.first;
  const auto to = worker.out->row<WritableRow>(row, id);
  if (searches()) {
    worker.batch.encode(format, row, reader.values.data(), to);
  } else {
    entry_of(format.encoding).encode(format, reader.values.data(), to);
  }

  std::vector<float>& error = worker.error;
  Codec{format, target_decoder_}.decode(worker.out->row(row, id), error);
  for (size_t i = 0; i < error.size(); ++i) error[i] -= reader.values[i];
  const float top = largest_of(error);
  if (!std::isfinite(top)) {
    bad_value("row {} has a value of magnitude {}, which {} cannot hold", id, reader.largest,
              name_of(format));
  }
  worker.largest_error = std::max(worker.largest_error, top);
  worker.of_errors.add(error);
  if (reader.change.empty()) return;
  worker.of_changes.add(reader.change);
  worker.of_changed_errors.add(error);
}

}  // namespace engram
