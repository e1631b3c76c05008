#include "runtime/state.hpp"

#include "base/error.hpp"

namespace engram {
namespace {

constexpr int64_t kMaxSlots = int64_t{1} << 24;

/// A list of integers, as long as `like` if that is present.
void expect_list(std::string_view name, const Tensor& list, std::string_view like_meaning = "",
                 const Tensor& like = {}) {
  expect_present(name, list);
  expect_dtype(name, list, {DType::kI32, DType::kI64});
  expect_rank(name, list, 1, "a list");
  if (like) expect_shape(name, list, like.shape, like_meaning);
  if (list.elements() > kMaxTokens) {
    bad_value("{}: {} entries are more than the limit of {}", name, list.elements(), kMaxTokens);
  }
}

}  // namespace

State::State(std::shared_ptr<Layer> layer, const StateOptions& options) : layer_(std::move(layer)) {
  view_.layout = layer_->constants().slot_layout(options.max_rollback);
  view_.slots = options.slots;
  view_.null_slot = options.null_slot.value_or(-1);
  if (options.buffer) adopt(options.buffer);
  if (view_.slots < 1 || view_.slots > kMaxSlots) {
    bad_value("slots: {} is not from 1 to {}", view_.slots, kMaxSlots);
  }
  log_ = WriteLog(view_.slots, options.max_rollback);
  if (options.buffer) {
    log_.lose_track();
    return;
  }

  Backend& backend = layer_->backend();
  const Queue queue = layer_->queue(nullptr);
  view_.stride = view_.layout.bytes();
  memory_ = backend.allocate(view_.slots * view_.stride);
  view_.data = address_of(memory_);
  backend.zero(view_.data, view_.slots * view_.stride, queue);
  backend.wait(queue);  // the first call may come on any stream
}

void State::adopt(const Tensor& buffer) {
  expect_rank("buffer", buffer, 2, "(slots, bytes)");
  const Place place = layer_->backend().place();
  if (buffer.place != place) {
    bad_value("buffer: it is on {}, but this layer keeps its state on {}", buffer.place.text(),
              place.text());
  }
  const int64_t needed = view_.layout.bytes();
  const int64_t row_bytes = bytes_of(buffer.dtype, buffer.shape[1]);
  if (row_bytes < needed) {
    bad_value("buffer: a row has {} bytes, but a slot with max_rollback {} needs {}", row_bytes,
              view_.layout.max_rollback, needed);
  }
  const int64_t rows = buffer.shape[0];
  view_.stride = rows > 1 ? bytes_of(buffer.dtype, buffer.strides[0]) : needed;
  if (buffer.strides[1] != 1 || view_.stride < needed) {
    bad_value("buffer: the strides are {}, but rows must be contiguous and {} bytes or more apart",
              buffer.strides.text(), needed);
  }
  if (view_.slots > rows) bad_value("buffer: it has {} rows, but slots is {}", rows, view_.slots);
  if (view_.slots == 0) view_.slots = rows;
  view_.data = buffer.data;
}

void State::note_written(const Layer::Lease& work) {
  if (work.is_captured() || !work->check.knows_all_writes()) log_.lose_track();
  log_.note(work->check.written());
}

void State::run(const Layer::Lease& work, EditKernel kernel, const Tensor& slots,
                const Tensor& with) {
  if (slots.elements() == 0) return;
  ((*work->pass).*kernel)({view_, slots.elements(), slots.ints(), with.ints()}, work.queue());
  note_written(work);
}

void State::reset(const Tensor& slots, engram_stream stream) {
  expect_list("slots", slots);
  const Layer::Lease work(*layer_, stream);
  const Tensor tidy = work->staging.make_contiguous(slots);
  work->check.reset(view_, tidy);
  run(work, &Pass::reset, work->staging.input("slots", tidy, work.queue()), {});
}

void State::fork(const Tensor& sources, const Tensor& targets, engram_stream stream) {
  expect_list("sources", sources);
  expect_list("targets", targets, "like sources", sources);
  const Layer::Lease work(*layer_, stream);
  Staging& staging = work->staging;
  const Tensor from = staging.make_contiguous(sources);
  const Tensor to = staging.make_contiguous(targets);
  work->check.fork(view_, from, to);
  run(work, &Pass::fork, staging.input("targets", to, work.queue()),
      staging.input("sources", from, work.queue()));
}

void State::expect_allowance(const SlotWrite& rollback, Queue queue) const {
  Backend& backend = layer_->backend();
  // Reading a GPU's header means waiting, which only a call that looks wrong may do.
  if (!backend.place().is_host() && log_.seems_to_allow(rollback.slot, -rollback.tokens)) return;
  std::array<uint8_t, sizeof(SlotHeader)> header{};
  backend.download(header.data(), address_of_slot(rollback.slot), header.size(), queue);
  const int64_t allowance = view_.layout.header(header.data()).allowance;
  throw_if(check_rollback(rollback.index, -rollback.tokens, allowance));
}

void State::rollback(const Tensor& slots, const Tensor& counts, engram_stream stream) {
  expect_list("slots", slots);
  expect_list("counts", counts, "like slots", slots);
  const Layer::Lease work(*layer_, stream);
  Staging& staging = work->staging;
  const Tensor dense_slots = staging.make_contiguous(slots);
  const Tensor dense_counts = staging.make_contiguous(counts);
  work->check.rollback(view_, dense_slots, dense_counts);
  for (const SlotWrite& write : work->check.written()) expect_allowance(write, work.queue());
  run(work, &Pass::rollback, staging.input("slots", dense_slots, work.queue()),
      staging.input("counts", dense_counts, work.queue()));
}

Address State::address_of_slot(int64_t slot) const {
  if (slot >= 0 && slot == view_.null_slot) {
    bad_value("slot: {} is the null slot, which holds no sequence", slot);
  }
  if (!view_.holds(slot)) bad_value("slot: {} is not from 0 to {}", slot, view_.slots - 1);
  return view_.data + slot * view_.stride;
}

std::vector<uint8_t> State::save(int64_t slot, engram_stream stream) {
  std::vector<uint8_t> bytes(view_.layout.bytes());
  layer_->backend().download(bytes.data(), address_of_slot(slot), view_.layout.bytes(),
                             layer_->queue(stream));
  return save_slot(slot_kind(), bytes.data());
}

void State::restore(int64_t slot, std::span<const uint8_t> data, engram_stream stream) {
  const Address target = address_of_slot(slot);
  const std::vector<uint8_t> bytes = restore_slot(slot_kind(), data);
  layer_->backend().upload(target, bytes.data(), view_.layout.bytes(), layer_->queue(stream));
  log_.note(std::array{SlotWrite{slot, 0, -1, view_.layout.header(bytes.data()).allowance}});
}

}  // namespace engram
