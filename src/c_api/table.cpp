#include "c_api/handles.hpp"
#include "table/lookup_call.hpp"

struct engram_pending_lookup {
  engram::PendingLookup pending;
};

namespace {

using engram::guarded;
using engram::required;
using engram::to_tensor;

engram::Table& table_of(const engram_table* handle) { return *required("table", handle).table; }

}  // namespace

engram_status engram_table_load(const engram_source* source, const engram_table_options* options,
                                engram_table** table) {
  return guarded([&] {
    engram_table*& result = required("table", table);
    const auto in =
        options == nullptr ? engram_table_options{} : engram::read_struct("options", options);
    engram::TableOptions how = engram::to_table_options(in, in.placement);
    how.placement_argument = "placement";
    if (in.row_range != nullptr) how.row_range = {in.row_range[0], in.row_range[1]};
    const auto context =
        std::make_shared<engram::Context>(engram::to_backend(in.device), in.threads);
    const engram::TableDescription what = engram::read_table(engram::to_source(source));
    const engram::DType dtype = in.dtype == 0 ? what.dtype : static_cast<engram::DType>(in.dtype);
    const auto loaded = std::make_shared<engram::Table>(context, what, dtype, how,
                                                        engram::to_overlays(in.overlays));
    engram::record_table(in.overlays, *loaded);
    result = new engram_table{loaded};
  });
}

void engram_table_free(engram_table* table) { delete table; }

engram_status engram_table_get_info(const engram_table* table, engram_table_info* info) {
  return guarded([&] {
    const engram::Table& from = table_of(table);
    engram::write_struct("info", info,
                         {.device = from.context().device_name().c_str(),
                          .placement = from.placement().name(),
                          .format = from.format_name().c_str(),
                          .dtype = static_cast<int32_t>(from.dtype()),
                          .memory = from.context().place().memory,
                          .device_index = from.context().place().index,
                          .width = from.format().width,
                          .rows = from.held().total,
                          .row_bytes = row_bytes(from.format()),
                          .first_row = from.held().first,
                          .held_rows = from.held().count});
  });
}

engram_status engram_table_get_stats(const engram_table* table, engram_table_stats* stats) {
  return guarded([&] { engram::write_struct("stats", stats, to_stats(table_of(table))); });
}

engram_status engram_table_set_num_threads(engram_table* table, int32_t threads) {
  return guarded([&] { table_of(table).context().set_threads(threads); });
}

engram_status engram_table_lookup(engram_table* table, const engram_tensor* row_ids,
                                  const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    table_of(table).lookup(to_tensor("row_ids", row_ids), to_tensor("out", out), stream);
  });
}

engram_status engram_table_lookup_stored(engram_table* table, const engram_tensor* row_ids,
                                         const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    table_of(table).lookup_stored(to_tensor("row_ids", row_ids), to_tensor("out", out), stream);
  });
}

engram_status engram_table_dequantize(engram_table* table, const engram_tensor* stored,
                                      const engram_tensor* row_ids, const engram_tensor* out,
                                      engram_stream stream) {
  return guarded([&] {
    table_of(table).dequantize(to_tensor("stored", stored), to_tensor("row_ids", row_ids),
                               to_tensor("out", out), stream);
  });
}

engram_status engram_table_prefetch(engram_table* table, const engram_tensor* row_ids,
                                    const engram_tensor* out, engram_stream stream,
                                    engram_pending_lookup** pending) {
  return guarded([&] {
    engram_pending_lookup*& result = required("pending", pending);
    result =
        new engram_pending_lookup{{required("table", table).table, to_tensor("row_ids", row_ids),
                                   to_tensor("out", out), stream}};
  });
}

engram_status engram_table_wait(engram_table* table, engram_pending_lookup* pending,
                                engram_stream stream) {
  return guarded([&] { required("pending", pending).pending.wait(table_of(table), stream); });
}

void engram_pending_lookup_free(engram_pending_lookup* pending) { delete pending; }

engram_status engram_table_advise(engram_table* table, const engram_tensor* row_ids,
                                  engram_stream stream) {
  return guarded([&] { table_of(table).advise(to_tensor("row_ids", row_ids), stream); });
}

engram_status engram_table_workspace_bytes(const engram_table* table, int64_t max_rows,
                                           int64_t* bytes) {
  return guarded([&] { required("bytes", bytes) = table_of(table).workspace_bytes(max_rows); });
}

engram_status engram_table_reserve(engram_table* table, int64_t max_rows,
                                   const engram_tensor* buffer, engram_owner owner) {
  return guarded([&] {
    const engram::Buffer kept = engram::to_owner(owner);
    table_of(table).reserve(max_rows, to_tensor("buffer", buffer), kept);
  });
}

engram_status engram_table_check(engram_table* table, engram_stream stream) {
  return guarded([&] { table_of(table).context().check(true, stream); });
}

engram_status engram_table_poll(engram_table* table) {
  return guarded([&] { table_of(table).context().check(false, nullptr); });
}
