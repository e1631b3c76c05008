// Overlays: a few rows of a table that are changed, while its file is left alone.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

namespace engram {

/// What tells one table from another, as far as it is known.
struct TableIdentity {
  int32_t layer = -1;  // unknown, like 0 rows and empty constants
  int64_t rows = 0;
  int32_t width = 0;
  std::vector<int64_t> multipliers;  // of the hash that reads it
  std::vector<int64_t> head_sizes;
};

/// Values that are added to rows after dequantizing, or that take their place.
struct OverlayRows {
  bool replaces = false;
  std::vector<int64_t> ids;
  std::vector<float> values;  // [ids.size(), width]
};

struct OverlayPart {
  std::shared_ptr<const OverlayRows> rows;
  TableIdentity target;  // at least its width
};

/// For one layer or for several.
struct Overlay {
  std::string path;  // empty unless it was loaded
  std::vector<OverlayPart> parts;
};

/// The first thing that is wrong with a part, or nothing. No id may be negative, past the target's
/// rows or named twice, and every value is finite.
std::string flaw_of(const OverlayPart& part);

/// The same overlay, whose parts for this table record it. Throws as merge_overlays() does.
Overlay recorded_on(const TableIdentity& table, Overlay overlay);

/// All that is done to one table's rows.
struct MergedOverlay {
  std::vector<int64_t> ids;  // rising
  std::vector<uint8_t> replaces;
  std::vector<float> values;
};

/// Additions to one row are summed in float32, and come after its replacement. `own` is the
/// checkpoint's, and counts as a part of the table, so a replacement overrides it. Throws for an
/// overlay that is for another table, and for two that replace one row.
MergedOverlay merge_overlays(const TableIdentity& table, const Overlay& own,
                             std::span<const Overlay> given);

}  // namespace engram
