#include "layer/call.hpp"

#include "base/error.hpp"
#include "base/overlap.hpp"

namespace engram {
namespace {

/// The tensor has the ids' shape plus (count * width) or (count, width).
void expect_groups(std::string_view name, const Tensor& tensor, const Shape& ids, int64_t count,
                   std::string_view unit, int64_t width) {
  const Shape flat = ids.plus({count * width});
  const Shape split = ids.plus({count, width});
  if (tensor.shape == flat || tensor.shape == split) return;
  if (tensor.rank() == flat.rank() && tensor.shape.slice(0, ids.rank()) == ids) {
    bad_value("{}: the last axis has {} elements, but this layer needs {} ({} {} of {})", name,
              tensor.shape.back(), count * width, count, unit, width);
  }
  bad_value("{}: the shape is {}, but input_ids of shape {} need {} or {}", name,
            tensor.shape.text(), ids.text(), flat.text(), split.text());
}

Batch plan_call(const Layer& layer, const BatchArgs& args, const State* state) {
  const MixerConstants& mixer = layer.mixer()->constants();
  const Batch batch = plan_batch(args, layer.hasher()->description(), layer.view_of(state));
  if (args.past_ids && state == nullptr && mixer.shape.conv_history() > 0) {
    bad_value(
        "past_ids: this layer's convolution reaches {} tokens back, so a sequence can go on "
        "only from a state, but none was given",
        mixer.shape.conv_history());
  }
  const HeldRows& held = layer.table()->held();
  if (args.rows) {
    expect_dtype("rows", args.rows, {mixer.dtype});
    expect_groups("rows", args.rows, args.input_ids.shape, mixer.shape.heads(), "rows",
                  mixer.shape.row_width);
  } else if (held.count != held.total) {
    bad_value(
        "rows: none were given, but this layer holds only {} of the table's {} rows; pass the sum "
        "of "
        "all ranks' lookups",
        held.count, held.total);
  }
  if (state != nullptr && state->buffer()) {
    for (const BatchField& field : kBatchFields)
      state->expect_outside(field.name, args.*field.argument);
    state->expect_outside("rows", args.rows);
    layer.table()->expect_outside("buffer", state->buffer());
  }
  return batch;
}

void plan_activations(const MixerConstants& layer, const Shape& ids, const ActivationArgs& args) {
  expect_present("hidden", args.hidden);
  expect_dtype("hidden", args.hidden, {layer.dtype});
  expect_groups("hidden", args.hidden, ids, layer.shape.streams, "streams", layer.shape.width);
  expect_present("out", args.out);
  expect_dtype("out", args.out, {layer.dtype});
  expect_shape("out", args.out, args.hidden.shape, "like hidden");
  expect_same_or_apart("out", args.out, "hidden", args.hidden);
  expect_dtype("gates", args.gates, {DType::kF32});
  expect_shape("gates", args.gates, ids.plus({layer.shape.streams}), "one for each stream");
  expect_apart("gates", args.gates, "hidden", args.hidden);
  expect_apart("gates", args.gates, "out", args.out);
}

}  // namespace

void CallScratch::carve(const Layer& layer, bool has_dense_rows, Scratch& scratch) {
  const Batch& sizes = mixer.batch;
  const LayerShape& shape = layer.mixer()->constants().shape;
  check = {sizes.sequences, scratch};
  if (sizes.tokens == 0) return;
  mixer.scratch = scratch;
  layer.mixer()->kernels().plan(mixer, scratch);
  if (mixer.prefetched) room = carve_arrays(sizes, shape.order, scratch);
  if (has_dense_rows) return;

  const int64_t count = sizes.tokens * shape.heads();
  Placement& placement = layer.table()->placement();
  const bool gathers = placement.in_place(count) == nullptr;
  // A CPU's prefetch runs on another thread, where it must not read the state.
  if (!gathers && !(mixer.prefetched && layer.context().place().is_host())) return;
  hash = scratch;
  layer.hasher()->kernels().plan(sizes, scratch);
  row_ids = scratch.device(bytes_of(DType::kI64, count));
  if (gathers) gather.emplace(placement, layer.context().backend(), count, scratch);
}

void CallScratch::plan_largest(const Layer& layer, const Batch& sizes, Scratch& scratch) {
  CallScratch largest{{{sizes}, true, layer.context().queue(nullptr).threads}};
  largest.carve(layer, false, scratch);
}

Call::Call(std::shared_ptr<Layer> layer, const BatchArgs& args, std::shared_ptr<State> state,
           bool prefetched, engram_stream stream)
    : layer_(std::move(layer)),
      state_(std::move(state)),
      ids_shape_(args.input_ids.shape),
      scratch_{{{plan_call(*layer_, args, state_.get())},
                prefetched,
                layer_->context().queue(stream).threads}},
      lease_(
          layer_->context(), {stream, scratch_.mixer.threads},
          [&](Scratch& scratch) { scratch_.carve(*layer_, static_cast<bool>(args.rows), scratch); },
          &layer_->reservation()) {
  MixerCall& call = scratch_.mixer;
  call.faults = lease_.faults();
  call.batch =
      scratch_.check.stage(call.batch, args, layer_->hasher()->constants().params(), lease_);
  if (state_) lease_.expect_outside("state", state_->buffer());
  lease_.expect_outside("rows", args.rows);
  if (args.rows) {
    dense_rows_ = lease_.staging().input("rows", args.rows, lease_.queue(), prefetched).data;
  } else {
    const Table& table = *layer_->table();
    const bool takes_codes = lease_.is_captured() &&
                             layer_->mixer()->kernels().takes_codes(table.format(), batch().tokens);
    overlay_ =
        table.overlay().use(lease_, takes_codes ? "it multiplies the table's FP8 codes" : nullptr);
  }
  keep_with_graph();
}

void Call::keep_with_graph() const {
  if (!lease_.is_captured()) return;
  lease_.keep(layer_);
  lease_.keep(state_);
}

void Call::hash(Queue queue) {
  layer_->hasher()->kernels().run({batch(), scratch_.hash, scratch_.mixer.faults}, scratch_.row_ids,
                                  queue);
  hashed_ = true;
}

RowSource Call::find_rows(Queue queue) {
  using Kind = RowSource::Kind;
  if (dense_rows_) return {.kind = Kind::kDense, .dense = dense_rows_};
  const Table& table = *layer_->table();
  const IntArray ids{scratch_.row_ids, sizeof(int64_t)};
  if (scratch_.gather && !hashed_) hash(queue);
  RowSource source{hashed_ ? Kind::kById : Kind::kHashed, nullptr, table.held()};
  if (scratch_.gather) {
    source = scratch_.gather->run(ids, layer_->context().faults(), queue);
  } else {
    source.view =
        table.placement().in_place(batch().tokens * layer_->hasher()->description().heads());
    if (hashed_) source.ids = ids;
  }
  source.overlay = overlay_.view;
  return source;
}

Activations Call::stage(const ActivationArgs& args) {
  plan_activations(layer_->mixer()->constants(), ids_shape_, args);
  const auto expect_outside = [&](std::string_view name, const Tensor& tensor) {
    if (state_) state_->expect_outside(name, tensor);
    lease_.expect_outside(name, tensor);
  };
  expect_outside("hidden", args.hidden);
  expect_outside("out", args.out);
  expect_outside("gates", args.gates);
  layer_->table()->expect_outside("out", args.out);
  layer_->table()->expect_outside("gates", args.gates);

  Staging& staging = lease_.staging();
  staging.forget_outputs();
  const Tensor hidden = staging.input("hidden", args.hidden, lease_.queue());
  return {hidden.data, staging.output("out", args.out).data,
          staging.output("gates", args.gates).data};
}

void Call::deliver() {
  if (state_) state_->note_written(scratch_.check, lease_);
  lease_.finish();
}

void Call::forward(const BatchArgs& args, const ActivationArgs& activations) {
  const Activations staged = stage(activations);
  expect_apart("out", activations.out, args);
  expect_apart("gates", activations.gates, args);
  if (is_empty()) return;
  const Queue queue = lease_.queue();
  layer_->mixer()->kernels().forward(scratch_.mixer, find_rows(queue), staged, queue);
  deliver();
}

void Call::start() {
  const MixerCall given = scratch_.mixer;
  const ArrayCopies copies =
      move_arrays(scratch_.mixer.batch, scratch_.room, layer_->hasher()->description().order());
  layer_->mixer()->kernels().begin_prefetch(given, copies, lease_.queue());
  if (layer_->context().place().is_host() && !dense_rows_) hash(lease_.queue());
  const auto project = [](void* context, Queue queue) {
    Call& call = *static_cast<Call*>(context);
    call.layer_->mixer()->kernels().project(call.scratch_.mixer, call.find_rows(queue), queue);
  };
  lease_.start({project, this});
}

void Call::join(Queue queue) {
  lease_.join({queue.stream, scratch_.mixer.threads});
  keep_with_graph();  // this may be another graph
}

void Call::finish(const Activations& activations) {
  layer_->mixer()->kernels().finish(scratch_.mixer, activations, lease_.queue());
  deliver();
}

}  // namespace engram
