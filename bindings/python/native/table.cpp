#include <nanobind/stl/array.h>

#include "handles.hpp"
#include "module.hpp"
#include "options.hpp"
#include "source.hpp"

namespace engram::python {
namespace {

using PendingLookup = Halves<engram_pending_lookup, engram_pending_lookup_free>;

Table load(nb::handle given, const LoadOptions& options,
           std::optional<std::array<int64_t, 2>> row_range, nb::object on_progress) {
  const Source source(given);
  Progress progress(std::move(on_progress));
  engram_table_options chosen = options.for_table(progress);
  if (row_range) chosen.row_range = row_range->data();
  engram_table* table = nullptr;
  progress.run([&] { return engram_table_load(source.get(), &chosen, &table); });
  return {nullptr, {table, {}}};
}

nb::dict info(const Table& table) {
  engram_table_info info{.struct_size = sizeof(engram_table_info)};
  check(engram_table_get_info(table.handle.get(), &info));
  nb::dict fields;
  fields["device"] = info.device;
  fields["placement"] = info.placement;
  fields["format"] = info.format;
  fields["dtype"] = engram_dtype_name(info.dtype);
  fields["cuda_index"] = cuda_index(info.memory, info.device_index);
  fields["width"] = info.width;
  fields["rows"] = info.rows;
  fields["row_bytes"] = info.row_bytes;
  fields["first_row"] = info.first_row;
  fields["held_rows"] = info.held_rows;
  return fields;
}

nb::dict stats(const Table& table) {
  engram_table_stats stats{.struct_size = sizeof(engram_table_stats)};
  run([&] { return engram_table_get_stats(table.handle.get(), &stats); });
  nb::dict fields;
  fields["rows"] = stats.rows;
  fields["hits"] = stats.hits;
  fields["bytes_read"] = stats.bytes_read;
  fields["cached_bytes"] = stats.cached_bytes;
  fields["seconds_waited"] = stats.seconds_waited;
  fields["advice_pending"] = stats.advice_pending;
  fields["advice_read"] = stats.advice_read;
  fields["advice_dropped"] = stats.advice_dropped;
  return fields;
}

void set_num_threads(const Table& table, int32_t threads) {
  run([&] { return engram_table_set_num_threads(table.handle.get(), threads); });
}

template <auto kLookUp>
void lookup(const Table& table, nb::handle row_ids, nb::handle out, Stream stream) {
  engram_table* handle = table.get();
  const Array ids("row_ids", row_ids, stream);
  const Array rows("out", out, stream, Use::kWrite);
  run([&] { return kLookUp(handle, ids.get(), rows.get(), handle_of(stream)); });
}

void dequantize(const Table& table, nb::handle given, nb::handle row_ids, nb::handle out,
                Stream stream) {
  const Array stored("stored", given, stream);
  const Array ids("row_ids", row_ids, stream);
  const Array rows("out", out, stream, Use::kWrite);
  run([&] {
    return engram_table_dequantize(table.handle.get(), stored.get(), ids.get(), rows.get(),
                                   handle_of(stream));
  });
}

PendingLookup prefetch(const Table& table, nb::handle row_ids, nb::handle out, Stream stream) {
  engram_table* handle = table.get();
  const Array ids("row_ids", row_ids, stream);
  const auto loan = std::make_shared<Borrowed>();
  const engram_tensor* rows = loan->add("out", out, stream, Use::kWrite);
  engram_pending_lookup* pending = nullptr;
  run([&] { return engram_table_prefetch(handle, ids.get(), rows, handle_of(stream), &pending); });
  return {loan, {pending, {}}};
}

void wait(const Table& table, PendingLookup& pending, Stream stream) {
  expect_unmoved(pending.arrays);
  pending.finish([&] {
    return engram_table_wait(table.handle.get(), pending.handle.get(), handle_of(stream));
  });
}

void advise(const Table& table, nb::handle row_ids, Stream stream) {
  const Array ids("row_ids", row_ids, stream);
  run([&] { return engram_table_advise(table.handle.get(), ids.get(), handle_of(stream)); });
}

int64_t workspace_bytes(const Table& table, int64_t max_rows) {
  int64_t bytes = 0;
  check(engram_table_workspace_bytes(table.handle.get(), max_rows, &bytes));
  return bytes;
}

void reserve(Table& table, int64_t max_rows, nb::handle buffer, Stream stream) {
  const auto loan = std::make_shared<Borrowed>();
  const engram_tensor* memory = loan->add("buffer", buffer, stream, Use::kWrite);
  const engram_owner owner = loan->owner();
  run([&] { return engram_table_reserve(table.handle.get(), max_rows, memory, owner); });
  if (memory != nullptr) table.workspace = loan;
}

void check_faults(const Table& table, bool waits, Stream stream) {
  engram_table* handle = table.handle.get();
  run([&] {
    return waits ? engram_table_check(handle, handle_of(stream)) : engram_table_poll(handle);
  });
}

}  // namespace

void bind_table(nb::module_& module) {
  const auto one = nb::arg();
  const auto maybe = nb::arg().none();
  const nb::class_<PendingLookup> pending(module, "PendingLookup");
  nb::class_<Table>(module, "Table")
      .def("info", &info)
      .def("stats", &stats)
      .def("set_num_threads", &set_num_threads)
      .def("lookup", &lookup<engram_table_lookup>, maybe, one, one)
      .def("lookup_stored", &lookup<engram_table_lookup_stored>, maybe, one, one)
      .def("dequantize", &dequantize, maybe, maybe, one, one)
      .def("prefetch", &prefetch, maybe, one, one)
      .def("wait", &wait)
      .def("advise", &advise, maybe, one)
      .def("workspace_bytes", &workspace_bytes)
      .def("reserve", &reserve, one, maybe, one)
      .def("check", &check_faults);
  module.def("load_table", &load, one, one, maybe, maybe);
}

}  // namespace engram::python
