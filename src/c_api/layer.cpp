#include "c_api/handles.hpp"
#include "layer/pending.hpp"

struct engram_pending {
  engram::Pending pending;
};

namespace {

using engram::BatchWithState;
using engram::guarded;
using engram::layer_of;
using engram::required;
using engram::to_batch;
using engram::to_tensor;

engram::ActivationArgs to_activations(const engram_activations* given) {
  const auto in = engram::read_struct("activations", given);
  return {to_tensor("hidden", in.hidden), to_tensor("out", in.out), to_tensor("gates", in.gates)};
}

/// Another layer's table may well have rows enough.
void expect_same_hash(const engram::TableIdentity& table, const engram::HashDescription& hash) {
  const bool same_sizes = table.head_sizes == hash.sizes;
  if (table.head_sizes.empty() || (same_sizes && table.multipliers == hash.multipliers)) return;
  engram::bad_value(
      "table: it comes from layer {} of its checkpoint, whose {} than this layer's, so tokens "
      "would read wrong rows; if that is meant, open it by its tensor's name",
      table.layer, same_sizes ? "hash has other multipliers" : "heads have other sizes");
}

}  // namespace

engram_status engram_layer_load(const engram_source* source, const engram_layer_options* options,
                                engram_layer** layer) {
  return guarded([&] {
    engram_layer*& result = required("layer", layer);
    const engram::LayerOptions how = engram::to_layer_options(options);
    engram::StoredMatrix given;
    if (how.given_table) given = {how.given_table->format(), how.given_table->held().total};
    const engram::LayerDescription what =
        engram::read_checkpoint(engram::to_source(source), how.given_table ? &given : nullptr);
    if (how.given_table) expect_same_hash(how.given_table->overlay().table(), what.hash);
    result = engram::new_layer(what, how, options);
  });
}

void engram_layer_free(engram_layer* layer) { delete layer; }

engram_status engram_layer_get_info(const engram_layer* layer, engram_layer_info* info) {
  return guarded([&] {
    const engram::Layer& from = layer_of(layer);
    const engram::MixerConstants& mixer = from.mixer()->constants();
    const engram::LayerShape& shape = mixer.shape;
    const engram::Table& table = *from.table();
    engram::write_struct("info", info,
                         {.family = from.family().c_str(),
                          .device = from.context().device_name().c_str(),
                          .table = table.placement().name(),
                          .table_format = table.format_name().c_str(),
                          .layer = from.number(),
                          .dtype = static_cast<int32_t>(mixer.dtype),
                          .memory = from.context().place().memory,
                          .device_index = from.context().place().index,
                          .streams = shape.streams,
                          .width = shape.width,
                          .order = shape.order,
                          .heads = shape.heads(),
                          .row_width = shape.row_width,
                          .conv_kernel = shape.conv_kernel,
                          .vocab_size = from.hasher()->description().vocab_size,
                          .table_rows = table.held().total,
                          .table_bytes = table.held().total * row_bytes(table.format()),
                          .first_row = table.held().first,
                          .held_rows = table.held().count,
                          .fingerprint = from.mixer()->fingerprints().version2});
  });
}

engram_status engram_layer_stats(const engram_layer* layer, engram_table_stats* stats) {
  return guarded([&] { engram::write_struct("stats", stats, to_stats(*layer_of(layer).table())); });
}

engram_status engram_layer_set_num_threads(engram_layer* layer, int32_t threads) {
  return guarded([&] { layer_of(layer).context().set_threads(threads); });
}

engram_status engram_layer_get_hasher(const engram_layer* layer, engram_hasher** hasher) {
  return guarded([&] {
    engram_hasher*& result = required("hasher", hasher);
    result = new engram_hasher{layer_of(layer).hasher()};
  });
}

engram_status engram_layer_get_table(const engram_layer* layer, engram_table** table) {
  return guarded([&] {
    engram_table*& result = required("table", table);
    result = new engram_table{layer_of(layer).table()};
  });
}

engram_status engram_layer_reserve(engram_layer* layer, int64_t max_tokens, int64_t max_sequences) {
  return guarded([&] { layer_of(layer).reserve(max_tokens, max_sequences, {}, nullptr); });
}

engram_status engram_layer_workspace_bytes(const engram_layer* layer, int64_t max_tokens,
                                           int64_t max_sequences, int64_t* bytes) {
  return guarded([&] {
    required("bytes", bytes) = layer_of(layer).workspace_bytes(max_tokens, max_sequences);
  });
}

engram_status engram_layer_reserve_in(engram_layer* layer, int64_t max_tokens,
                                      int64_t max_sequences, const engram_tensor* buffer,
                                      engram_owner owner) {
  return guarded([&] {
    const engram::Buffer kept = engram::to_owner(owner);
    layer_of(layer).reserve(max_tokens, max_sequences,
                            to_tensor("buffer", &required("buffer", buffer)), kept);
  });
}

engram_status engram_layer_forward(engram_layer* layer, const engram_batch* batch,
                                   const engram_activations* activations, engram_stream stream) {
  return guarded([&] {
    const BatchWithState in = to_batch(batch);
    layer_of(layer).forward(in.args, in.state, to_activations(activations), stream);
  });
}

engram_status engram_layer_row_ids(engram_layer* layer, const engram_batch* batch,
                                   const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    const BatchWithState in = to_batch(batch);
    layer_of(layer).row_ids(in.args, in.state, to_tensor("out", out), stream);
  });
}

engram_status engram_layer_lookup(engram_layer* layer, const engram_tensor* row_ids,
                                  const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    layer_of(layer).table()->lookup(to_tensor("row_ids", row_ids), to_tensor("out", out), stream);
  });
}

engram_status engram_layer_lookup_stored(engram_layer* layer, const engram_tensor* row_ids,
                                         const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    layer_of(layer).table()->lookup_stored(to_tensor("row_ids", row_ids), to_tensor("out", out),
                                           stream);
  });
}

engram_status engram_layer_dequantize(engram_layer* layer, const engram_tensor* stored,
                                      const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    layer_of(layer).table()->dequantize(to_tensor("stored", stored), {}, to_tensor("out", out),
                                        stream);
  });
}

engram_status engram_layer_advise(engram_layer* layer, const engram_batch* batch,
                                  engram_stream stream) {
  return guarded([&] {
    const BatchWithState in = to_batch(batch);
    layer_of(layer).advise(in.args, in.state, stream);
  });
}

engram_status engram_layer_prefetch(engram_layer* layer, const engram_batch* batch,
                                    engram_stream stream, engram_pending** pending) {
  return guarded([&] {
    engram_pending*& result = required("pending", pending);
    const BatchWithState in = to_batch(batch);
    result = new engram_pending{{required("layer", layer).layer, in.args, in.state, stream}};
  });
}

engram_status engram_layer_apply(engram_layer* layer, engram_pending* pending,
                                 const engram_activations* activations, engram_stream stream) {
  return guarded([&] {
    required("pending", pending)
        .pending.apply(layer_of(layer), to_activations(activations), stream);
  });
}

void engram_pending_free(engram_pending* pending) { delete pending; }

engram_status engram_layer_check(engram_layer* layer, engram_stream stream) {
  return guarded([&] { layer_of(layer).context().check(true, stream); });
}

engram_status engram_layer_poll(engram_layer* layer) {
  return guarded([&] { layer_of(layer).context().check(false, nullptr); });
}
