#include "runtime/call.hpp"

#include "base/error.hpp"
#include "runtime/state.hpp"

namespace engram {
namespace {

struct BatchArray {
  const char* name;
  Tensor BatchArgs::*member;
};

constexpr std::array kIntegerArrays = {
    BatchArray{"input_ids", &BatchArgs::input_ids},
    BatchArray{"cu_seqlens", &BatchArgs::cu_seqlens},
    BatchArray{"slots", &BatchArgs::slots},
    BatchArray{"mask", &BatchArgs::mask},
    BatchArray{"has_state", &BatchArgs::has_state},
    BatchArray{"past_ids", &BatchArgs::past_ids},
    BatchArray{"snapshot targets", &BatchArgs::snapshot_targets},
    BatchArray{"snapshot offsets", &BatchArgs::snapshot_offsets}};

StateView view_of(const Layer& layer, const State* state) {
  if (state == nullptr) return {};
  if (&state->layer() != &layer) {
    bad_value("state: it was made by another layer, on {}; save and restore move a sequence over",
              state->layer().facts().device);
  }
  return state->view();
}

}  // namespace

Call::Call(Layer& layer, const BatchArgs& args, State* state, engram_stream stream)
    : layer_(layer),
      state_(state),
      batch_(plan_batch(layer.constants(), args, view_of(layer, state))),
      ids_shape_(args.input_ids.shape),
      work_(layer, stream) {
  Staging& staging = work_->staging;
  BatchArgs staged = args;
  for (const auto& [name, member] : kIntegerArrays) {
    if (staged.*member) staged.*member = staging.make_contiguous(staged.*member);
  }
  work_->check.batch(batch_, staged, layer.constants().hash_params());
  for (const auto& [name, member] : kIntegerArrays) {
    if (staged.*member) staged.*member = staging.input(name, staged.*member, work_.queue());
  }
  batch_ = with_arrays(batch_, staged);
  rows_ = staging.input("rows", args.rows, work_.queue()).data;
}

void Call::row_ids(const Tensor& out) {
  expect_present("out", out);
  expect_dtype("out", out, {DType::kI64});
  expect_shape("out", out, ids_shape_.plus({layer_.constants().shape.heads()}),
               "the ids' shape plus a row for each head");
  const Address ids = work_->staging.output("out", out).data;
  if (is_empty()) return;
  work_->pass->hash(batch_, ids, work_.queue());
  work_->staging.finish(work_.queue());
}

void Call::hash(Queue queue) {
  const int64_t count = batch_.tokens * layer_.constants().shape.heads();
  row_ids_ = {work_->scratch.reserve(layer_.backend(), bytes_of(DType::kI64, count)),
              sizeof(int64_t)};
  work_->pass->hash(batch_, row_ids_.data, queue);
}

RowSource Call::find_rows(Queue queue) {
  if (rows_) return {{}, rows_};
  const int64_t count = batch_.tokens * layer_.constants().shape.heads();
  if (const RowView* view = layer_.table().in_place(count)) return {{view, row_ids_}};
  if (!row_ids_) hash(queue);
  const RowRequest gathered = work_.gatherer().gather(row_ids_, count, queue);
  failed_ = gathered.failed;
  return {gathered};
}

Activations Call::stage(const ActivationArgs& args) {
  plan_activations(layer_.constants(), ids_shape_, args);
  Staging& staging = work_->staging;
  const Tensor hidden = staging.input("hidden", args.hidden, work_.queue());
  return {hidden.data, staging.output("out", args.out).data,
          staging.output("gates", args.gates).data};
}

void Call::deliver() {
  if (state_ != nullptr) state_->note_written(work_);
  work_.finish(failed_);
}

void Call::forward(const ActivationArgs& args) {
  const Activations activations = stage(args);
  if (is_empty()) return;
  work_->pass->forward(batch_, find_rows(work_.queue()), activations, work_.queue());
  deliver();
}

void Call::read_state() {
  work_->pass->note_slots(batch_, work_.queue());
  if (layer_.backend().place().is_host() && !rows_) hash(work_.queue());
}

void Call::project(Queue queue) { work_->pass->project(batch_, find_rows(queue), queue); }

void Call::finish(const Activations& activations) {
  work_->pass->finish(batch_, activations, work_.queue());
  deliver();
}

}  // namespace engram
