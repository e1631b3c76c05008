#include "base/contiguous.hpp"
#include "base/fork.hpp"
#include "c_api/handles.hpp"
#include "checkpoint/overlay_file.hpp"

namespace engram {
namespace {

std::shared_ptr<const Overlay> overlay_of(const engram_overlay* handle) {
  const engram_overlay& given = required("overlay", handle);
  const auto lock = brief_lock();
  return given.overlay;
}

engram_overlay* new_handle(Overlay overlay) {
  return new engram_overlay{std::make_shared<Overlay>(std::move(overlay))};
}

const OverlayPart& part_of(const Overlay& overlay, int32_t index) {
  if (index < 0 || index >= std::ssize(overlay.parts)) {
    bad_value("part: found {}, but the overlay has {} parts", index, overlay.parts.size());
  }
  return overlay.parts[index];
}

ContiguousHostArray on_host(std::string_view name, const Tensor& array,
                            std::initializer_list<DType> dtypes, int rank, std::string_view axes) {
  expect_present(name, array);
  expect_dtype(name, array, dtypes);
  expect_rank(name, array, rank, axes);
  if (!array.place.is_host()) {
    bad_value("{}: the array is on {}, but must be on the host", name, array.place.text());
  }
  return ContiguousHostArray(array);
}

OverlayPart to_part(const engram_overlay_rows& in) {
  const auto ids =
      on_host("row_ids", to_tensor("row_ids", in.row_ids), {DType::kI32, DType::kI64}, 1, "(rows)");
  const auto values = on_host("values", to_tensor("values", in.values),
                              {DType::kF32, DType::kBf16, DType::kF16}, 2, "(rows, width)");
  const Tensor& floats = values.tensor();
  const int64_t count = ids.tensor().elements();
  const int64_t width = floats.shape[1];
  expect_shape("values", floats, {count, width}, "a row for each id");
  if (width < 1 || width > INT32_MAX) bad_value("values: a row has {} elements", width);
  const std::string_view mode = in.mode == nullptr ? "add" : in.mode;
  if (mode != "add" && mode != "replace") {
    bad_value("mode: '{:.40}' is unknown; use 'add' or 'replace'", mode);
  }
  if (in.layer != nullptr && *in.layer < 0) bad_value("layer: {} is negative", *in.layer);

  OverlayRows rows{mode == "replace", std::vector<int64_t>(count),
                   std::vector<float>(count * width)};
  const IntArray numbers = ids.tensor().ints();
  for (int64_t i = 0; i < count; ++i) rows.ids[i] = numbers[i];
  for (int64_t i = 0; i < count * width; ++i) {
    rows.values[i] = load_float(floats.dtype, floats.data.as<void>(), i);
  }
  OverlayPart part{std::make_shared<OverlayRows>(std::move(rows)),
                   {in.layer == nullptr ? -1 : *in.layer, 0, static_cast<int32_t>(width)}};
  if (const std::string flaw = flaw_of(part); !flaw.empty()) bad_value("overlay: {}", flaw);
  return part;
}

}  // namespace

std::vector<Overlay> to_overlays(engram_overlay* const* list) {
  std::vector<Overlay> overlays;
  for (; list != nullptr && *list != nullptr; ++list) overlays.push_back(*overlay_of(*list));
  return overlays;
}

void record_table(engram_overlay* const* list, const Table& table) {
  for (; list != nullptr && *list != nullptr; ++list) {
    std::shared_ptr<const Overlay> recorded =
        std::make_shared<Overlay>(recorded_on(table.overlay().table(), *overlay_of(*list)));
    const auto lock = brief_lock();
    (*list)->overlay.swap(recorded);
  }
}

}  // namespace engram

using engram::guarded;
using engram::new_handle;
using engram::overlay_of;
using engram::required;

engram_status engram_overlay_create(const engram_overlay_rows* rows, engram_overlay** overlay) {
  return guarded([&] {
    engram_overlay*& result = required("overlay", overlay);
    const auto in = engram::read_struct("rows", rows);
    engram::Overlay made{"", {engram::to_part(in)}};
    if (in.table != nullptr) made = recorded_on(in.table->table->overlay().table(), made);
    result = new_handle(made);
  });
}

engram_status engram_overlay_join(engram_overlay* const* overlays, engram_overlay** joined) {
  return guarded([&] {
    engram_overlay*& result = required("joined", joined);
    engram::Overlay all;
    for (const engram::Overlay& one : engram::to_overlays(overlays)) {
      all.parts.insert(all.parts.end(), one.parts.begin(), one.parts.end());
    }
    if (all.parts.empty()) engram::bad_value("overlays: there are none to join");
    result = new_handle(all);
  });
}

engram_status engram_overlay_part(const engram_overlay* overlay, int32_t index,
                                  engram_overlay** part) {
  return guarded([&] {
    engram_overlay*& result = required("part", part);
    const auto whole = overlay_of(overlay);
    result = new_handle({whole->path, {engram::part_of(*whole, index)}});
  });
}

engram_status engram_overlay_load(const char* path, engram_overlay** overlay) {
  return guarded([&] {
    engram_overlay*& result = required("overlay", overlay);
    result = new_handle(engram::load_overlay(&required("path", path)));
  });
}

engram_status engram_overlay_save(const engram_overlay* overlay, const char* path) {
  return guarded([&] { engram::save_overlay(*overlay_of(overlay), &required("path", path)); });
}

engram_status engram_overlay_get_info(const engram_overlay* overlay, int32_t part,
                                      engram_overlay_info* info) {
  return guarded([&] {
    const auto whole = overlay_of(overlay);
    const auto& [rows, target] = engram::part_of(*whole, part);
    engram::write_struct("info", info,
                         {.parts = static_cast<int32_t>(whole->parts.size()),
                          .layer = target.layer,
                          .mode = rows->replaces ? "replace" : "add",
                          .rows = std::ssize(rows->ids),
                          .table_rows = target.rows,
                          .width = target.width,
                          .records_hash = target.multipliers.empty() ? 0 : 1,
                          .row_ids = rows->ids.data(),
                          .values = rows->values.data()});
  });
}

void engram_overlay_free(engram_overlay* overlay) { delete overlay; }

engram_status engram_table_set_overlay(engram_table* table, engram_overlay* const* overlays,
                                       engram_stream stream) {
  return guarded([&] {
    const engram::Table& target = *required("table", table).table;
    target.overlay().set(engram::to_overlays(overlays), target.context().queue(stream));
    engram::record_table(overlays, target);
  });
}
