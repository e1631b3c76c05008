#include "overlay.hpp"

#include <nanobind/stl/optional.h>

#include "handles.hpp"
#include "module.hpp"

namespace engram::python {
namespace {

template <class Make, class... Arguments>
Overlay made_by(Make make, Arguments... arguments) {
  engram_overlay* handle = nullptr;
  run([&] { return make(arguments..., &handle); });
  return {{handle, engram_overlay_free}};
}

Overlay create(nb::handle row_ids, nb::handle values, const char* mode,
               std::optional<int32_t> layer, const Table* table) {
  const Array ids("row_ids", row_ids);
  const Array floats("values", values);
  const engram_overlay_rows rows{.struct_size = sizeof rows,
                                 .row_ids = ids.get(),
                                 .values = floats.get(),
                                 .mode = mode,
                                 .layer = layer ? &*layer : nullptr,
                                 .table = table == nullptr ? nullptr : table->handle.get()};
  return made_by(engram_overlay_create, &rows);
}

Overlay load(const nb::bytes& path) { return made_by(engram_overlay_load, path.c_str()); }

Overlay join(nb::handle overlays) {
  return made_by(engram_overlay_join, OverlayList(overlays).get());
}

Overlay part(const Overlay& overlay, int32_t index) {
  return made_by(engram_overlay_part, overlay.handle.get(), index);
}

void save(const Overlay& overlay, const nb::bytes& path) {
  const char* name = path.c_str();
  run([&] { return engram_overlay_save(overlay.handle.get(), name); });
}

/// Of the first part. The arrays are views that keep the overlay alive.
nb::dict info(nb::handle self) {
  engram_overlay_info info{.struct_size = sizeof info};
  check(engram_overlay_get_info(nb::cast<const Overlay&>(self).handle.get(), 0, &info));
  const auto rows = static_cast<size_t>(info.rows);
  nb::dict fields;
  fields["parts"] = info.parts;
  fields["layer"] = info.layer;
  fields["mode"] = info.mode;
  fields["row_ids"] = nb::ndarray<nb::numpy, const int64_t>(info.row_ids, {rows}, self);
  fields["values"] = nb::ndarray<nb::numpy, const float>(
      info.values, {rows, static_cast<size_t>(info.width)}, self);
  return fields;
}

void set_overlay(const Table& table, nb::handle overlays, Stream stream) {
  const OverlayList list(overlays);
  run([&] { return engram_table_set_overlay(table.handle.get(), list.get(), handle_of(stream)); });
}

}  // namespace

OverlayList::OverlayList(nb::handle sequence) {
  for (const nb::handle item : sequence) {
    handles_.push_back(owners_.emplace_back(nb::cast<const Overlay&>(item)).handle.get());
  }
  handles_.push_back(nullptr);
}

void bind_overlay(nb::module_& module) {
  const auto one = nb::arg();
  const auto maybe = nb::arg().none();
  nb::class_<Overlay>(module, "Overlay").def("info", &info).def("part", &part).def("save", &save);
  module.def("new_overlay", &create, maybe, maybe, one, maybe, maybe);
  module.def("load_overlay", &load);
  module.def("join_overlays", &join);
  module.def("set_overlay", &set_overlay);
}

}  // namespace engram::python
