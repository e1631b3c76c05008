#include <utility>

#include "batch.hpp"
#include "module.hpp"
#include "options.hpp"
#include "source.hpp"

namespace engram::python {
namespace {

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

using Pending = Halves<engram_pending, engram_pending_free>;

Layer load(nb::handle given, const LoadOptions& options, const Table* embedding,
           nb::object on_progress) {
  const Source source(given);
  Progress progress(std::move(on_progress));
  engram_layer_options chosen = options.for_layer(progress);
  if (embedding != nullptr) chosen.embedding = embedding->get();
  engram_layer* layer = nullptr;
  progress.run([&] { return engram_layer_load(source.get(), &chosen, &layer); });
  return {embedding == nullptr ? nullptr : embedding->rows, {layer, {}}};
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
  fields["cuda_index"] = cuda_index(info.memory, info.device_index);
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
  fields["fingerprint"] = info.fingerprint;
  return fields;
}

Table table_of(const Layer& layer) {
  engram_table* table = nullptr;
  check(engram_layer_get_table(layer.handle.get(), &table));
  return {layer.rows, {table, {}}};
}

Hasher hasher_of(const Layer& layer) {
  engram_hasher* hasher = nullptr;
  check(engram_layer_get_hasher(layer.handle.get(), &hasher));
  return {{hasher, {}}};
}

int64_t workspace_bytes(const Layer& layer, int64_t max_tokens, int64_t max_sequences) {
  int64_t bytes = 0;
  check(engram_layer_workspace_bytes(layer.handle.get(), max_tokens, max_sequences, &bytes));
  return bytes;
}

void reserve(Layer& layer, int64_t max_tokens, int64_t max_sequences, nb::handle buffer,
             Stream stream) {
  engram_layer* handle = layer.handle.get();
  if (buffer.is_none())
    return run([&] { return engram_layer_reserve(handle, max_tokens, max_sequences); });
  const auto loan = std::make_shared<Borrowed>();
  const engram_tensor* memory = loan->add("buffer", buffer, stream, Use::kWrite);
  const engram_owner owner = loan->owner();
  run([&] { return engram_layer_reserve_in(handle, max_tokens, max_sequences, memory, owner); });
  layer.workspace = loan;
}

void forward(const Layer& layer, nb::handle input_ids, const nb::dict& fields, nb::handle hidden,
             nb::handle out, nb::handle gates, Stream stream) {
  engram_layer* handle = layer.get();
  const Batch batch(input_ids, fields, stream);
  const Activations activations(hidden, out, gates, stream);
  run([&] {
    return engram_layer_forward(handle, batch.get(), activations.get(), handle_of(stream));
  });
}

void row_ids(const Layer& layer, nb::handle input_ids, const nb::dict& fields, nb::handle out,
             Stream stream) {
  const Batch batch(input_ids, fields, stream);
  const Array ids("out", out, stream, Use::kWrite);
  run([&] {
    return engram_layer_row_ids(layer.handle.get(), batch.get(), ids.get(), handle_of(stream));
  });
}

void advise(const Layer& layer, nb::handle input_ids, const nb::dict& fields, Stream stream) {
  const Batch batch(input_ids, fields, stream);
  run([&] { return engram_layer_advise(layer.handle.get(), batch.get(), handle_of(stream)); });
}

Pending prefetch(const Layer& layer, nb::handle input_ids, const nb::dict& fields, Stream stream) {
  engram_layer* handle = layer.get();
  const Batch batch(input_ids, fields, stream);
  engram_pending* pending = nullptr;
  run([&] { return engram_layer_prefetch(handle, batch.get(), handle_of(stream), &pending); });
  return {batch.state() == nullptr ? nullptr : batch.state()->buffer, {pending, {}}};
}

void apply(const Layer& layer, Pending& pending, nb::handle hidden, nb::handle out,
           nb::handle gates, Stream stream) {
  engram_layer* handle = layer.get();
  expect_unmoved(pending.arrays);
  const Activations activations(hidden, out, gates, stream);
  pending.finish([&] {
    return engram_layer_apply(handle, pending.handle.get(), activations.get(), handle_of(stream));
  });
}

}  // namespace

void bind_layer(nb::module_& module) {
  const auto one = nb::arg();
  const auto maybe = nb::arg().none();
  const nb::class_<Pending> pending(module, "Pending");
  nb::class_<Layer>(module, "Layer")
      .def("info", &info)
      .def("table", &table_of)
      .def("hasher", &hasher_of)
      .def("workspace_bytes", &workspace_bytes)
      .def("reserve", &reserve, one, one, maybe, one)
      .def("forward", &forward, maybe, one, maybe, maybe, maybe, one)
      .def("row_ids", &row_ids, maybe, one, one, one)
      .def("advise", &advise, maybe, one, one)
      .def("prefetch", &prefetch, maybe, one, one)
      .def("apply", &apply, one, maybe, maybe, maybe, one);
  module.def("load", &load, one, one, maybe, maybe);
}

}  // namespace engram::python
