#include "c_api/handles.hpp"
#include "runtime/pending.hpp"

struct engram_pending {
  engram::Pending pending;
};

namespace {

using engram::guarded;
using engram::layer_of;
using engram::required;
using engram::to_tensor;

struct BatchWithState {
  engram::BatchArgs args;
  std::shared_ptr<engram::State> state;
};

BatchWithState to_batch(const engram_batch* given) {
  const auto in = engram::read_struct("batch", given);
  return {{to_tensor("input_ids", in.input_ids), to_tensor("cu_seqlens", in.cu_seqlens),
           to_tensor("slots", in.slots), to_tensor("mask", in.mask),
           to_tensor("has_state", in.has_state), to_tensor("past_ids", in.past_ids),
           to_tensor("snapshot targets", in.snapshot_targets),
           to_tensor("snapshot offsets", in.snapshot_offsets), to_tensor("rows", in.rows)},
          in.state == nullptr ? nullptr : in.state->state};
}

engram::ActivationArgs to_activations(const engram_activations* given) {
  const auto in = engram::read_struct("activations", given);
  return {to_tensor("hidden", in.hidden), to_tensor("out", in.out), to_tensor("gates", in.gates)};
}

}  // namespace

engram_status engram_layer_load(const engram_source* source, const engram_layer_options* options,
                                engram_layer** layer) {
  return guarded([&] {
    engram_layer*& result = required("layer", layer);
    const engram::LayerOptions how = engram::to_layer_options(options);
    const engram::LayerDescription what = engram::read_checkpoint(engram::to_source(source));
    result = new engram_layer{std::make_shared<engram::Layer>(what, how)};
  });
}

void engram_layer_free(engram_layer* layer) { delete layer; }

engram_status engram_layer_get_info(const engram_layer* layer, engram_layer_info* info) {
  return guarded([&] {
    const engram::Layer& from = layer_of(layer);
    const engram::LayerShape& shape = from.constants().shape;
    engram::write_struct("info", info,
                         {.family = from.facts().family.c_str(),
                          .device = from.facts().device.c_str(),
                          .table = from.table().placement(),
                          .table_format = from.facts().table_format.c_str(),
                          .layer = from.facts().layer,
                          .dtype = static_cast<int32_t>(from.constants().dtype),
                          .memory = from.backend().place().memory,
                          .device_index = from.backend().place().index,
                          .streams = shape.streams,
                          .width = shape.width,
                          .order = shape.order,
                          .heads = shape.heads(),
                          .row_width = shape.row_width,
                          .conv_kernel = shape.conv_kernel,
                          .vocab_size = from.constants().hash.vocab_size,
                          .table_rows = from.constants().table_rows,
                          .table_bytes = from.facts().table_bytes,
                          .first_row = from.table().first_row(),
                          .held_rows = from.table().rows()});
  });
}

engram_status engram_layer_stats(const engram_layer* layer, engram_table_stats* stats) {
  return guarded([&] {
    const engram::TableStats from = layer_of(layer).table().stats();
    engram::write_struct("stats", stats,
                         {.rows = from.rows,
                          .hits = from.hits,
                          .bytes_read = from.bytes_read,
                          .cached_bytes = from.cached_bytes,
                          .seconds_waited = from.seconds_waited});
  });
}

engram_status engram_layer_set_num_threads(engram_layer* layer, int32_t threads) {
  return guarded([&] { layer_of(layer).set_threads(threads); });
}

engram_status engram_layer_reserve(engram_layer* layer, int64_t max_tokens, int64_t max_sequences) {
  return guarded([&] { layer_of(layer).reserve(max_tokens, max_sequences); });
}

engram_status engram_layer_forward(engram_layer* layer, const engram_batch* batch,
                                   const engram_activations* activations, engram_stream stream) {
  return guarded([&] {
    const BatchWithState in = to_batch(batch);
    layer_of(layer).forward(in.args, in.state.get(), to_activations(activations), stream);
  });
}

engram_status engram_layer_row_ids(engram_layer* layer, const engram_batch* batch,
                                   const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    const BatchWithState in = to_batch(batch);
    layer_of(layer).row_ids(in.args, in.state.get(), to_tensor("out", out), stream);
  });
}

engram_status engram_layer_lookup(engram_layer* layer, const engram_tensor* row_ids,
                                  const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    layer_of(layer).lookup(to_tensor("row_ids", row_ids), to_tensor("out", out), stream);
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
  return guarded([&] { layer_of(layer).check(stream); });
}
