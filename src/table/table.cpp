#include "table/table.hpp"

#include "base/contiguous.hpp"
#include "base/error.hpp"
#include "base/overlap.hpp"
#include "formats/registry.hpp"
#include "table/lookup_call.hpp"

namespace engram {
namespace {

constexpr int64_t kMaxReservedRows = int64_t{1} << 40;

void expect_row_count(int64_t rows) {
  if (rows < 0 || rows > kMaxReservedRows) {
    bad_value("max_rows: {} is not from 0 to {}", rows, kMaxReservedRows);
  }
}

std::vector<Tensor> borrowed_arrays(const StoredMatrix& stored) {
  std::vector<Tensor> arrays;
  for (int p = 0; p < kPlanes && plane_bytes(stored.format, p) > 0; ++p) {
    const Extent& extent = stored.shards.front()[p];
    if (extent.file || extent.owner) continue;
    const int64_t bytes = stored.rows * plane_bytes(stored.format, p);
    arrays.push_back(Tensor::dense(extent.data, DType::kU8, {bytes}, stored.place));
  }
  return arrays;
}

Buffer upload_constants(const RowFormat& format, const Context& context) {
  Backend& backend = context.backend();
  Buffer copy = backend.allocate(format.constant_bytes);
  backend.upload(address_of(copy), format.constants.as<void>(), format.constant_bytes,
                 context.queue(nullptr));
  backend.wait(context.queue(nullptr));
  return copy;
}

/// Rows whose planes lie side by side, as lookup_stored gives them.
RowView view_of_stored(const RowFormat& format, Address data, int64_t count, int64_t max_bytes) {
  const int64_t bytes = row_bytes(format);
  RowView view{format, 0, count, aligned_block_rows(format, count, max_bytes)};
  for (int64_t first = 0; first < count; first += view.block_rows) {
    auto& planes = view.blocks.emplace_back();
    Address at = data + first * bytes;
    for (int p = 0; p < kPlanes && plane_bytes(format, p) > 0; ++p) {
      view.strides[p] = bytes;
      planes[p] = at;
      at = at + plane_bytes(format, p);
    }
  }
  return view;
}

}  // namespace

DType checked_activation(DType dtype) {
  if (dtype != DType::kF32 && dtype != DType::kBf16 && dtype != DType::kF16) {
    bad_value("dtype: {} is no type for a hidden state; use float32, bfloat16 or float16",
              name_of(dtype));
  }
  return dtype;
}

Table::Table(std::shared_ptr<Context> context, TableDescription description, DType dtype,
             TableOptions options, std::span<const Overlay> overlays, Buffer owner)
    : context_(std::move(context)),
      borrowed_owner_(std::move(owner)),
      borrowed_(borrowed_arrays(description.matrix)),
      overlay_(std::make_shared<OverlaySlot>(context_->backend(), description.identity(),
                                             description.own_overlay)),
      format_name_(name_of(description.matrix.format)),
      dtype_(checked_activation(dtype)) {
  // First, so that a wrong overlay is refused before the long load.
  if (!overlays.empty() || !description.own_overlay.parts.empty()) {
    overlay_->set(overlays, context_->queue(nullptr));
  }
  StoredMatrix& stored = description.matrix;
  options.threads = context_->queue(nullptr).threads;
  if (stored.constants) {
    constants_ = upload_constants(stored.format, *context_);
    stored.format.constants = address_of(constants_);
  }
  placement_ = place_table(stored, context_->backend(), options);
}

Table::Table(std::shared_ptr<Context> context, const Table& other, DType dtype)
    : context_(std::move(context)),
      borrowed_owner_(other.borrowed_owner_),
      borrowed_(other.borrowed_),
      constants_(other.constants_),
      overlay_(other.overlay_),
      placement_(other.placement_),
      format_name_(other.format_name_),
      dtype_(dtype) {
  if (context_->place() != other.context_->place()) {
    bad_value("table: it is on {}, but the layer runs on {}", other.context_->device_name(),
              context_->device_name());
  }
}

void Table::expect_outside(std::string_view name, const Tensor& out) const {
  for (const Tensor& array : borrowed_) expect_apart(name, out, "the table", array);
}

int64_t Table::workspace_bytes(int64_t rows) const {
  expect_row_count(rows);
  return Reservation::bytes_for(
      *context_, [&](Scratch& scratch) { LookupCall::plan_largest(*this, rows, scratch); });
}

void Table::reserve(int64_t rows, const Tensor& buffer, Buffer owner) {
  expect_row_count(rows);
  expect_outside("buffer", buffer);
  reservation_.reserve(
      *context_, [&](Scratch& scratch) { LookupCall::plan_largest(*this, rows, scratch); }, buffer,
      std::move(owner));
}

void Table::lookup(const Tensor& row_ids, const Tensor& out, engram_stream stream) {
  LookupCall(shared_from_this(), row_ids, out, dtype_, false, stream).run();
}

void Table::lookup_stored(const Tensor& row_ids, const Tensor& out, engram_stream stream) {
  LookupCall(shared_from_this(), row_ids, out, DType::kU8, false, stream).run();
}

void Table::advise(const Tensor& row_ids, engram_stream stream) {
  expect_present("row_ids", row_ids);
  expect_dtype("row_ids", row_ids, {DType::kI32, DType::kI64});
  const int64_t count = row_ids.elements();
  if (count == 0) return;
  if (row_ids.place.is_host()) {
    const ContiguousHostArray ids(row_ids);
    check_row_ids(ids.tensor(), held());
    return placement_->advise(ids.tensor().ints(), count);
  }
  if (!placement_->takes_advice() && row_ids.place == context_->place()) return;
  Lease lease(*context_, context_->queue(stream), [](Scratch&) {});
  advise_in_stream(lease.staging().input("row_ids", row_ids, lease.queue()).ints(), count, lease);
}

void Table::advise_in_stream(IntArray ids, int64_t count, Lease& lease) {
  const int64_t bytes = count * ids.element_bytes;
  const IntArray on_host{lease.scratch().pinned(bytes), ids.element_bytes};
  Backend& backend = context_->backend();
  lease.keep(shared_from_this());
  backend.download_pinned(on_host.data.as<void>(), ids.data, bytes, lease.queue());
  backend.run_on_host(
      [placement = placement_.get(), on_host, count] { placement->advise(on_host, count); },
      lease.queue());
  lease.finish();
}

void Table::dequantize(const Tensor& stored, const Tensor& row_ids, const Tensor& out,
                       engram_stream stream) {
  expect_present("stored", stored);
  expect_dtype("stored", stored, {DType::kU8});
  const Shape rows = stored.shape.slice(0, std::max(0, stored.rank() - 1));
  expect_shape("stored", stored, rows.plus({row_bytes(format())}),
               "any shape plus the bytes of a stored row");
  if (!row_ids && entry_of(format().encoding).needs_ids) {
    bad_value("row_ids: none were given, but rows of {} decode only with their ids", format_name_);
  }
  expect_dtype("row_ids", row_ids, {DType::kI32, DType::kI64});
  expect_shape("row_ids", row_ids, rows, "one for each stored row");
  expect_present("out", out);
  expect_dtype("out", out, {dtype_});
  expect_shape("out", out, rows.plus({format().width}), "the rows' shape plus the row width");
  expect_apart_from_input("out", out, "stored", stored);
  expect_apart_from_input("out", out, "row_ids", row_ids);
  expect_outside("out", out);
  const int64_t count = rows.elements();
  if (count == 0) return;

  Lease lease(*context_, context_->queue(stream), [](Scratch&) {});
  const OverlaySlot::Use overlay =
      overlay_->use(lease, row_ids ? nullptr : "it dequantizes rows without their ids");
  if (overlay.view.index && !row_ids) {
    bad_value("row_ids: none were given, but the table has an overlay, which needs them");
  }
  Staging& staging = lease.staging();
  Backend& backend = context_->backend();
  const HeldRows all{0, held().total, held().total};  // the rows may come from any range
  const Tensor dense_ids = staging.make_contiguous(row_ids);
  check_row_ids(dense_ids, all);
  const IntArray ids = staging.input("row_ids", dense_ids, lease.queue()).ints();
  const RowView view = view_of_stored(format(), staging.input("stored", stored, lease.queue()).data,
                                      count, backend.max_buffer_bytes());
  const Address to = staging.output("out", out).data;
  lease.keep(shared_from_this());
  backend.table_kernels().lookup(
      {{RowSource::Kind::kGathered, &view, all, ids, {}, {}, overlay.view},
       count,
       dtype_,
       to,
       lease.faults()},
      lease.queue());
  lease.finish();
}

}  // namespace engram
