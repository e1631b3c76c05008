// Streams a table into a file, in a new format or with changed rows, and measures what that loses.
#pragma once

#include <optional>

#include "base/progress.hpp"
#include "checkpoint/write/safetensors_writer.hpp"
#include "description/overlay.hpp"

namespace engram {

/// The errors are against the source's values, with the overlay applied.
struct ConvertReport {
  double relative_error = 0;
  double max_error = 0;
  int64_t source_table_bytes = 0;
  int64_t target_table_bytes = 0;
  double overlay_error = 0;  // of the overlay's rows, relative to their change
};

struct Requantizing {
  const StoredMatrix& table;
  const MergedOverlay& overlay;
  std::optional<std::string> table_type;  // absent keeps the bytes of all other rows
  RowDecoder (*decoder_of)(Encoding);
  Progress progress;

  /// Without its tensor scale, if that depends on the values. Throws if it cannot be written.
  RowFormat target_format() const;

  /// Writes whole rows into the tensor `name`, and sets the scale of the target's `format`.
  ConvertReport write(const SafetensorsWriter& writer, const std::string& name,
                      RowFormat& format) const;
};

}  // namespace engram
