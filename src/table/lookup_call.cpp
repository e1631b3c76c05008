#include "table/lookup_call.hpp"

#include "base/error.hpp"
#include "base/overlap.hpp"

namespace engram {
namespace {

Lookup plan_lookup(const Table& table, const Tensor& row_ids, const Tensor& out, DType dtype) {
  expect_present("row_ids", row_ids);
  expect_dtype("row_ids", row_ids, {DType::kI32, DType::kI64});
  expect_present("out", out);
  expect_dtype("out", out, {dtype});
  if (dtype == DType::kU8) {
    expect_shape("out", out, row_ids.shape.plus({row_bytes(table.format())}),
                 "the ids' shape plus the bytes of a stored row");
  } else {
    expect_shape("out", out, row_ids.shape.plus({table.format().width}),
                 "the ids' shape plus the row width");
  }
  expect_apart_from_input("out", out, "row_ids", row_ids);
  table.expect_outside("out", out);
  const int64_t count = row_ids.elements();
  return {{RowSource::Kind::kById, table.placement().in_place(count), table.held()}, count, dtype};
}

}  // namespace

void check_row_ids(const Tensor& row_ids, const HeldRows& held) {
  if (!row_ids || !row_ids.place.is_host()) return;
  const IntArray ids = row_ids.ints();
  for (int64_t i = 0, count = row_ids.elements(); i < count; ++i) {
    if (const Fault fault = held.check(i, ids[i])) throw_if(fault);
  }
}

LookupCall::LookupCall(std::shared_ptr<Table> table, const Tensor& row_ids, const Tensor& out,
                       DType dtype, bool prefetches, engram_stream stream)
    : table_(std::move(table)),
      lookup_(plan_lookup(*table_, row_ids, out, dtype)),
      lease_(
          table_->context(), table_->context().queue(stream),
          [&](Scratch& scratch) {
            if (lookup_.source.view != nullptr || lookup_.count == 0) return;
            gather_.emplace(table_->placement(), table_->context().backend(), lookup_.count,
                            scratch);
          },
          &table_->reservation()) {
  lease_.expect_outside("row_ids", row_ids);
  lease_.expect_outside("out", out);
  if (lookup_.count == 0) return;
  Staging& staging = lease_.staging();
  const Tensor dense_ids = staging.make_contiguous(row_ids);
  check_row_ids(dense_ids, table_->held());
  lookup_.source.ids = staging.input("row_ids", dense_ids, lease_.queue(), prefetches).ints();
  lookup_.out = staging.output("out", out).data;
  lookup_.faults = lease_.faults();
  overlay_ = table_->overlay().use(lease_);
  lease_.keep(table_);
}

void LookupCall::plan_largest(const Table& table, int64_t count, Scratch& scratch) {
  if (count > 0 && table.placement().in_place(count) == nullptr) {
    const Gather gather(table.placement(), table.context().backend(), count, scratch);
  }
  scratch.device(bytes_of(DType::kI64, count));
}

void LookupCall::fetch(Queue queue) {
  Context& context = table_->context();
  if (gather_) lookup_.source = gather_->run(lookup_.source.ids, context.faults(), queue);
  lookup_.source.overlay = overlay_.view;
  context.backend().table_kernels().lookup(lookup_, queue);
}

void LookupCall::run() {
  if (lookup_.count == 0) return;
  fetch(lease_.queue());
  lease_.finish();
}

void LookupCall::start() {
  if (lookup_.count == 0) return;
  lease_.start(
      {[](void* call, Queue queue) { static_cast<LookupCall*>(call)->fetch(queue); }, this});
}

void LookupCall::expect_joinable(engram_stream stream) const {
  lease_.expect_joinable(table_->context().queue(stream));
}

void LookupCall::wait(engram_stream stream) {
  if (lookup_.count == 0) return;
  lease_.join(table_->context().queue(stream));
  lease_.finish();
}

PendingLookup::PendingLookup(std::shared_ptr<Table> table, const Tensor& row_ids, const Tensor& out,
                             engram_stream stream) {
  const DType dtype = table->dtype();
  call_.emplace(std::move(table), row_ids, out, dtype, true, stream).start();
}

void PendingLookup::wait(const Table& table, engram_stream stream) {
  if (!call_) bad_value("pending: it was waited for already, and a prefetch serves one lookup");
  if (&table != &call_->table()) bad_value("pending: it was prefetched by another table");
  call_->expect_joinable(stream);
  try {
    call_->wait(stream);
  } catch (...) {
    call_.reset();
    throw;
  }
  call_.reset();
}

}  // namespace engram
