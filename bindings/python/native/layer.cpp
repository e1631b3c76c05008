#include <nanobind/stl/optional.h>
#include <nanobind/stl/unique_ptr.h>

#include <utility>

#include "handles.hpp"
#include "module.hpp"
#include "options.hpp"
#include "source.hpp"

namespace engram::python {
namespace {

/// The tuple that _layer._batch makes, as an engram_batch.
class Batch {
 public:
  Batch(const nb::tuple& given, Stream stream)
      : input_ids_("input_ids", given[0], stream),
        cu_seqlens_("cu_seqlens", given[1], stream),
        state_(given[2]),
        slots_("slots", given[3], stream),
        mask_("mask", given[4], stream),
        has_state_("has_state", given[5], stream),
        past_ids_("past_ids", given[6], stream),
        targets_("snapshot targets", given[7], stream),
        offsets_("snapshot offsets", given[8], stream),
        rows_("rows", given[9], stream),
        batch_{.struct_size = sizeof(engram_batch),
               .input_ids = input_ids_.get(),
               .cu_seqlens = cu_seqlens_.get(),
               .state = state_.is_none() ? nullptr : nb::cast<State&>(state_).handle.get(),
               .slots = slots_.get(),
               .mask = mask_.get(),
               .has_state = has_state_.get(),
               .past_ids = past_ids_.get(),
               .snapshot_targets = targets_.get(),
               .snapshot_offsets = offsets_.get(),
               .rows = rows_.get()} {}

  const engram_batch* get() const { return &batch_; }

 private:
  Array input_ids_, cu_seqlens_;
  nb::object state_;
  Array slots_, mask_, has_state_, past_ids_, targets_, offsets_, rows_;
  engram_batch batch_;
};

class Activations {
 public:
  Activations(nb::handle hidden, nb::handle out, nb::handle gates, Stream stream)
      : hidden_("hidden", hidden, stream),
        out_("out", out, stream, Use::kWrite),
        gates_("gates", gates, stream, Use::kWrite),
        activations_{sizeof(engram_activations), hidden_.get(), out_.get(), gates_.get()} {}

  const engram_activations* get() const { return &activations_; }

 private:
  Array hidden_, out_, gates_;
  engram_activations activations_;
};

struct Pending {
  Pending(nb::handle owner, const nb::tuple& given, Stream stream)
      : layer(nb::borrow(owner)), batch(given, stream) {}

  nb::object layer;
  Batch batch;
  bool in_apply = false;  // guarded by the GIL
  std::unique_ptr<engram_pending, FreeWithoutGil<engram_pending_free>> handle;
};

Layer load(nb::handle given, const LayerOptions& options, nb::object on_progress) {
  const Source source(given);
  Progress progress(std::move(on_progress));
  const engram_layer_options chosen = options.with(progress);
  engram_layer* layer = nullptr;
  progress.run([&] { return engram_layer_load(source.get(), &chosen, &layer); });
  return {nb::none(), {layer, {}}};
}

nb::dict info(const Layer& layer) {
  engram_layer_info info{.struct_size = sizeof(engram_layer_info)};
  check(engram_layer_get_info(layer.handle.get(), &info));
  nb::dict fields;
  fields["family"] = info.family;
  fields["device"] = info.device;
  fields["table"] = info.table;
  fields["table_format"] = info.table_format;
  fields["layer"] = info.layer;
  fields["dtype"] = engram_dtype_name(info.dtype);
  fields["cuda_index"] = info.memory == ENGRAM_MEMORY_CUDA ? info.device_index : -1;
  fields["streams"] = info.streams;
  fields["width"] = info.width;
  fields["order"] = info.order;
  fields["heads"] = info.heads;
  fields["row_width"] = info.row_width;
  fields["conv_kernel"] = info.conv_kernel;
  fields["vocab_size"] = info.vocab_size;
  fields["table_rows"] = info.table_rows;
  fields["table_bytes"] = info.table_bytes;
  fields["first_row"] = info.first_row;
  fields["held_rows"] = info.held_rows;
  return fields;
}

nb::dict stats(const Layer& layer) {
  engram_table_stats stats{.struct_size = sizeof(engram_table_stats)};
  run([&] { return engram_layer_stats(layer.handle.get(), &stats); });
  nb::dict fields;
  fields["rows"] = stats.rows;
  fields["hits"] = stats.hits;
  fields["bytes_read"] = stats.bytes_read;
  fields["cached_bytes"] = stats.cached_bytes;
  fields["seconds_waited"] = stats.seconds_waited;
  return fields;
}

void set_num_threads(const Layer& layer, int32_t threads) {
  run([&] { return engram_layer_set_num_threads(layer.handle.get(), threads); });
}

void reserve(const Layer& layer, int64_t max_tokens, int64_t max_sequences) {
  run([&] { return engram_layer_reserve(layer.handle.get(), max_tokens, max_sequences); });
}

void forward(const Layer& layer, const nb::tuple& given, nb::handle hidden, nb::handle out,
             nb::handle gates, Stream stream) {
  const Batch batch(given, stream);
  const Activations activations(hidden, out, gates, stream);
  run([&] {
    return engram_layer_forward(layer.handle.get(), batch.get(), activations.get(),
                                handle_of(stream));
  });
}

void row_ids(const Layer& layer, const nb::tuple& given, nb::handle out, Stream stream) {
  const Batch batch(given, stream);
  const Array ids("out", out, stream, Use::kWrite);
  run([&] {
    return engram_layer_row_ids(layer.handle.get(), batch.get(), ids.get(), handle_of(stream));
  });
}

void lookup(const Layer& layer, nb::handle given, nb::handle out, Stream stream) {
  const Array ids("row_ids", given, stream);
  const Array rows("out", out, stream, Use::kWrite);
  run([&] {
    return engram_layer_lookup(layer.handle.get(), ids.get(), rows.get(), handle_of(stream));
  });
}

std::unique_ptr<Pending> prefetch(const Layer& layer, const nb::tuple& given, Stream stream) {
  auto pending = std::make_unique<Pending>(nb::find(layer), given, stream);
  engram_pending* handle = nullptr;
  run([&] {
    return engram_layer_prefetch(layer.handle.get(), pending->batch.get(), handle_of(stream),
                                 &handle);
  });
  pending->handle.reset(handle);
  return pending;
}

void apply(const Layer& layer, Pending& pending, nb::handle hidden, nb::handle out,
           nb::handle gates, Stream stream) {
  const Activations activations(hidden, out, gates, stream);
  if (std::exchange(pending.in_apply, true)) {
    throw nb::value_error("pending: another thread is applying it, and a prefetch serves one call");
  }
  const engram_status status = without_gil([&] {
    return engram_layer_apply(layer.handle.get(), pending.handle.get(), activations.get(),
                              handle_of(stream));
  });
  pending.in_apply = false;
  check(status);
}

void check_values(const Layer& layer, Stream stream) {
  run([&] { return engram_layer_check(layer.handle.get(), handle_of(stream)); });
}

}  // namespace

void bind_layer(nb::module_& module) {
  const auto one = nb::arg();
  const auto maybe = nb::arg().none();
  const nb::class_<Pending> pending(module, "Pending");
  nb::class_<Layer>(module, "Layer")
      .def("info", &info)
      .def("stats", &stats)
      .def("set_num_threads", &set_num_threads)
      .def("reserve", &reserve)
      .def("forward", &forward, one, maybe, maybe, maybe, one)
      .def("row_ids", &row_ids)
      .def("lookup", &lookup, maybe, one, one)
      .def("prefetch", &prefetch)
      .def("apply", &apply, one, maybe, maybe, maybe, one)
      .def("check", &check_values);
  module.def("load", &load, one, one, maybe);
}

}  // namespace engram::python
