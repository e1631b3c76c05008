#include "description/overlay.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.hpp"

namespace engram {
namespace {

std::string name_of(const Overlay& overlay) {
  return overlay.path.empty() ? "overlay" : "overlay " + overlay.path;
}

/// Why a part is not for this table, or nothing. Where both sides know the hash, that decides, and
/// the layer's number does not: a layer that was made from arrays has lost it.
std::string mismatch(const TableIdentity& target, const TableIdentity& table) {
  const bool has_hash = !target.multipliers.empty() && !table.multipliers.empty();
  const bool same_hash =
      has_hash && target.multipliers == table.multipliers && target.head_sizes == table.head_sizes;
  if (!same_hash && std::min(target.layer, table.layer) >= 0 && target.layer != table.layer) {
    return fmt::format("it is for layer {}, but the table is that of layer {}", target.layer,
                       table.layer);
  }
  if (target.width != table.width) {
    return fmt::format("its rows have {} elements, but the table's have {}", target.width,
                       table.width);
  }
  if (target.rows != 0 && target.rows != table.rows) {
    return fmt::format("it is for a table of {} rows, but this one has {}", target.rows,
                       table.rows);
  }
  if (!has_hash || same_hash) return {};
  return fmt::format("it is for a table whose hash has other {}",
                     target.multipliers != table.multipliers ? "multipliers" : "head sizes");
}

/// The indices of the parts for this table. All others must be for other layers.
std::vector<size_t> parts_for(const TableIdentity& table, const Overlay& overlay) {
  std::vector<size_t> chosen;
  std::string other_layer;
  int32_t layer = -1;
  for (size_t i = 0; i < overlay.parts.size(); ++i) {
    const auto& [rows, target] = overlay.parts[i];
    if (std::string cause = mismatch(target, table); !cause.empty()) {
      if (target.layer < 0 || target.layer == table.layer) {
        bad_value("{}: {}", name_of(overlay), cause);
      }
      other_layer = std::move(cause);
      continue;
    }
    if (std::min(layer, target.layer) >= 0 && layer != target.layer) {
      bad_value("{}: it has rows for layers {} and {}, and nothing tells which this table is",
                name_of(overlay), layer, target.layer);
    }
    layer = std::max(layer, target.layer);
    for (const int64_t id : rows->ids) {
      if (id < table.rows) continue;
      bad_value("{}: it names row {}, but the table has {} rows", name_of(overlay), id, table.rows);
    }
    chosen.push_back(i);
  }
  if (chosen.empty()) bad_value("{}: {}", name_of(overlay), other_layer);
  return chosen;
}

/// One row of one part. Those of a row apply in the order of `step`.
struct Change {
  enum Step : uint8_t { kOwn, kReplace, kAdd };

  int64_t id;
  Step step;
  const float* values;
  const Overlay* from;
};

void collect(const TableIdentity& table, const Overlay& overlay, bool is_own,
             std::vector<Change>& changes) {
  for (const size_t part : parts_for(table, overlay)) {
    const OverlayRows& rows = *overlay.parts[part].rows;
    const Change::Step given = rows.replaces ? Change::kReplace : Change::kAdd;
    for (size_t i = 0; i < rows.ids.size(); ++i) {
      changes.push_back(
          {rows.ids[i], is_own ? Change::kOwn : given, &rows.values[i * table.width], &overlay});
    }
  }
}

}  // namespace

std::string flaw_of(const OverlayPart& part) {
  const OverlayRows& rows = *part.rows;
  std::vector<int64_t> ids = rows.ids;
  std::ranges::sort(ids);
  if (!ids.empty() && ids.front() < 0) return fmt::format("row {} is negative", ids.front());
  if (!ids.empty() && part.target.rows != 0 && ids.back() >= part.target.rows) {
    return fmt::format("it names row {}, but the table has {} rows", ids.back(), part.target.rows);
  }
  if (const auto twice = std::ranges::adjacent_find(ids); twice != ids.end()) {
    return fmt::format("row {} is named twice", *twice);
  }
  const auto bad = std::ranges::find_if(rows.values, [](float x) { return !std::isfinite(x); });
  if (bad == rows.values.end()) return {};
  return fmt::format("row {} has the value {}",
                     rows.ids[(bad - rows.values.begin()) / part.target.width], *bad);
}

Overlay recorded_on(const TableIdentity& table, Overlay overlay) {
  for (const size_t part : parts_for(table, overlay)) {
    TableIdentity& target = overlay.parts[part].target;
    if (target.layer < 0) target.layer = table.layer;
    target.rows = table.rows;
    if (!target.multipliers.empty()) continue;
    target.multipliers = table.multipliers;
    target.head_sizes = table.head_sizes;
  }
  return overlay;
}

MergedOverlay merge_overlays(const TableIdentity& table, const Overlay& own,
                             std::span<const Overlay> given) {
  std::vector<Change> changes;
  if (!own.parts.empty()) collect(table, own, true, changes);
  for (const Overlay& overlay : given) collect(table, overlay, false, changes);
  std::ranges::stable_sort(changes, {}, [](const Change& c) { return std::pair(c.id, c.step); });

  MergedOverlay merged;
  merged.values.reserve(changes.size() * table.width);
  const Change* last = nullptr;
  for (const Change& change : changes) {
    const bool is_first = last == nullptr || last->id != change.id;
    if (is_first) {
      merged.ids.push_back(change.id);
      merged.replaces.push_back(0);
      merged.values.resize(merged.values.size() + table.width);
    }
    float* values = &merged.values[merged.values.size() - table.width];
    if (change.step == Change::kReplace) {
      if (!is_first && last->step == Change::kReplace) {
        bad_value("{}: it replaces row {}, and so does {}", name_of(*change.from), change.id,
                  last->from->path.empty() ? "another" : last->from->path);
      }
      merged.replaces.back() = 1;
    }
    if (is_first || change.step == Change::kReplace) {
      std::copy_n(change.values, table.width, values);
    } else {
      for (int32_t i = 0; i < table.width; ++i) values[i] += change.values[i];
      if (!std::all_of(values, values + table.width, [](float x) { return std::isfinite(x); })) {
        bad_value("{}: the overlays' sum for row {} overflows", name_of(*change.from), change.id);
      }
    }
    last = &change;
  }
  return merged;
}

}  // namespace engram
