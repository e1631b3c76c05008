#include "mixer/state.hpp"

#include "base/error.hpp"
#include "base/overlap.hpp"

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

State::State(std::shared_ptr<Mixer> mixer, const StateOptions& options)
    : mixer_(std::move(mixer)), memory_(options.owner) {
  view_.layout = mixer_->slot_layout(options.max_rollback);
  view_.slots = options.slots;
  view_.null_slot = options.null_slot.value_or(-1);
  if (options.buffer) adopt(options.buffer);
  if (view_.slots < 1 || view_.slots > kMaxSlots) {
    bad_value("slots: {} is not from 1 to {}", view_.slots, kMaxSlots);
  }
  if (options.buffer) return;

  Context& context = mixer_->context();
  if (!context.place().is_host()) log_.follow_allowances(view_.slots, options.max_rollback);
  view_.stride = view_.layout.bytes();
  memory_ = context.backend().allocate_zeros(view_.slots * view_.stride);
  view_.data = address_of(memory_);
}

State::~State() {
  if (memory_) mixer_->context().wait_idle();
}

void State::adopt(const Tensor& buffer) {
  expect_rank("buffer", buffer, 2, "(slots, bytes)");
  const Place place = mixer_->context().place();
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
  buffer_ = {buffer.data, DType::kU8, place, {view_.slots, needed}, {view_.stride, 1}};
}

void State::expect_outside(std::string_view name, const Tensor& tensor) const {
  expect_apart(name, tensor, "the state's buffer", buffer_);
}

void State::note_written(const ContentCheck& check, const Lease& lease) {
  if (lease.is_captured() || !check.knows_all_writes()) log_.forget_allowances();
  log_.note(check.written());
}

void State::edit(SlotEdit::Kind kind, const List& slots, const List& with, engram_stream stream) {
  expect_outside(slots.name, slots.tensor);
  expect_outside(with.name, with.tensor);
  Context& context = mixer_->context();
  const int64_t count = slots.tensor.elements();
  ContentCheck check;
  Lease lease(context, context.queue(stream), [&](Scratch& scratch) { check = {count, scratch}; });
  Staging& staging = lease.staging();
  const Tensor written = staging.make_contiguous(slots.tensor);
  const Tensor paired = staging.make_contiguous(with.tensor);
  switch (kind) {
    case SlotEdit::Kind::kReset: check.reset(view_, written); break;
    case SlotEdit::Kind::kFork: check.fork(view_, paired, written); break;
    case SlotEdit::Kind::kRollback:
      check.rollback(view_, written, paired);
      for (const SlotWrite& write : check.written()) expect_allowance(write, lease.queue());
      break;
  }
  const SlotEdit edit{kind,
                      view_,
                      count,
                      staging.input(slots.name, written, lease.queue()).ints(),
                      staging.input(with.name, paired, lease.queue()).ints(),
                      lease.faults()};
  if (count == 0) return;
  lease.keep(shared_from_this());
  mixer_->kernels().edit(edit, lease.scratch(), lease.queue());
  note_written(check, lease);
  lease.finish();
}

void State::reset(const Tensor& slots, engram_stream stream) {
  expect_list("slots", slots);
  edit(SlotEdit::Kind::kReset, {"slots", slots}, {"", {}}, stream);
}

void State::fork(const Tensor& sources, const Tensor& targets, engram_stream stream) {
  expect_list("sources", sources);
  expect_list("targets", targets, "like sources", sources);
  edit(SlotEdit::Kind::kFork, {"targets", targets}, {"sources", sources}, stream);
}

void State::rollback(const Tensor& slots, const Tensor& counts, engram_stream stream) {
  expect_list("slots", slots);
  expect_list("counts", counts, "like slots", slots);
  edit(SlotEdit::Kind::kRollback, {"slots", slots}, {"counts", counts}, stream);
}

void State::expect_allowance(const SlotWrite& rollback, Queue queue) const {
  Backend& backend = mixer_->context().backend();
  // Reading a GPU's header means waiting, which only a call that looks wrong may do.
  if (!backend.place().is_host() && log_.seems_to_allow(rollback.slot, -rollback.tokens)) return;
  SlotHeader header{};
  backend.download(&header, address_of_slot(rollback.slot), sizeof header, queue);
  throw_if(check_rollback(view_.layout, header, rollback.index, rollback.slot, -rollback.tokens));
}

Address State::address_of_slot(int64_t slot) const {
  if (slot >= 0 && slot == view_.null_slot) {
    bad_value("slot: {} is the null slot, which holds no sequence", slot);
  }
  if (!view_.holds(slot)) bad_value("slot: {} is not from 0 to {}", slot, view_.slots - 1);
  return view_.data + slot * view_.stride;
}

std::vector<uint8_t> State::save(int64_t slot, engram_stream stream) {
  Context& context = mixer_->context();
  std::vector<uint8_t> bytes(view_.layout.bytes());
  context.backend().download(bytes.data(), address_of_slot(slot), view_.layout.bytes(),
                             context.queue(stream));
  context.check(true, stream);  // a call that failed has left the slot behind its sequence
  if (!view_.layout.accepts(SlotLayout::header(bytes.data()))) {
    throw_if({FaultKind::kForeignSlot, 0, slot});
  }
  return save_slot(slot_kind(), bytes.data());
}

void State::restore(int64_t slot, std::span<const uint8_t> data, engram_stream stream) {
  const Address target = address_of_slot(slot);
  const std::vector<uint8_t> bytes = restore_slot(slot_kind(), data);
  Context& context = mixer_->context();
  const Lease lease(context, context.queue(stream), [](Scratch&) {});  // for its fence
  context.backend().upload(target, bytes.data(), view_.layout.bytes(), lease.queue());
  log_.note(std::array{SlotWrite{slot, 0, -1, SlotLayout::header(bytes.data()).allowance}});
}

}  // namespace engram
