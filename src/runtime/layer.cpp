#include "runtime/layer.hpp"

#include "base/error.hpp"
#include "base/threads.hpp"
#include "runtime/call.hpp"
#include "runtime/saved_state.hpp"

namespace engram {
namespace {

DType activation_dtype(const LayerDescription& description, const LayerOptions& options) {
  const DType dtype = options.dtype == DType::kNone ? description.dtype : options.dtype;
  if (dtype != DType::kF32 && dtype != DType::kBf16 && dtype != DType::kF16) {
    bad_value("dtype: {} is no type for a hidden state; use float32, bfloat16 or float16",
              name_of(dtype));
  }
  return dtype;
}

}  // namespace

Layer::Layer(const LayerDescription& description, const LayerOptions& options)
    : backend_(options.backend),
      threads_(options.threads),
      constants_(description, activation_dtype(description, options)),
      facts_{description.family,        description.layer,
             backend_->name(),          name_of(description.table.format),
             description.table.bytes(), fingerprint_of(description)},
      workspaces_(*backend_) {
  TableOptions table = options.table;
  table.threads = queue(nullptr).threads;
  // The dense weights come first, so that the table's placement sees the memory that is left.
  device_layer_ =
      backend_->new_layer({description.mixer, constants_, options.fp8_projection, table.threads});
  table_ = open_table(description.table, *backend_, table);
}

void Layer::set_threads(int threads) {
  expect_thread_count(threads);
  threads_ = threads;
}

Queue Layer::queue(engram_stream stream) const {
  const int threads = threads_;
  return {stream, threads == 0 ? default_threads() : threads};
}

Layer::Lease::Lease(Layer& layer, engram_stream stream)
    : WorkspacePool::Lease(layer.workspaces_, layer.shared_from_this(), layer.queue(stream)),
      table_(*layer.table_),
      device_(*layer.backend_) {
  Workspace& workspace = **this;
  if (!workspace.pass) workspace.pass = layer.device_layer_->new_pass();
}

Gatherer& Layer::Lease::gatherer() const {
  Workspace& workspace = **this;
  if (!workspace.gatherer) workspace.gatherer = table_.new_gatherer();
  return *workspace.gatherer;
}

void Layer::Lease::finish(Address failed) const {
  if (!(*this)->staging.finish(queue()) || !failed) return;
  uint32_t flag = 0;
  device_.download(&flag, failed, sizeof flag, queue());
  if (flag == 0) return;
  table_.check();
  bad_checkpoint("table: a read failed, and another call has reported why");
}

void Layer::expect_all_rows(const BatchArgs& batch) const {
  if (batch.rows || table_->rows() == constants_.table_rows) return;
  bad_value(
      "rows: none were given, but this share holds only {} of the table's {} rows; pass the sum of "
      "all shares' lookups",
      table_->rows(), constants_.table_rows);
}

void Layer::reserve(int64_t tokens, int64_t sequences) {
  if (std::min(tokens, sequences) < 0 || std::max(tokens, sequences) > kMaxTokens) {
    bad_value("reserve: {} tokens in {} sequences; each must be from 0 to {}", tokens, sequences,
              kMaxTokens);
  }
  if (tokens == 0) return;
  const Lease work(*this, nullptr);
  const int64_t rows = tokens * constants_.shape.heads();
  work->pass->reserve(tokens, sequences, work.queue());
  work->check.reserve(std::min(tokens, sequences));
  work->scratch.reserve(*backend_, bytes_of(DType::kI64, rows));
  if (table_->in_place(rows) == nullptr) work.gatherer().reserve(rows);
}

void Layer::forward(const BatchArgs& batch, State* state, const ActivationArgs& activations,
                    engram_stream stream) {
  expect_all_rows(batch);
  Call call(*this, batch, state, stream);
  call.forward(activations);
}

void Layer::row_ids(const BatchArgs& batch, State* state, const Tensor& out, engram_stream stream) {
  Call call(*this, batch, state, stream);
  call.row_ids(out);
}

void Layer::lookup(const Tensor& row_ids, const Tensor& out, engram_stream stream) {
  expect_present("row_ids", row_ids);
  expect_dtype("row_ids", row_ids, {DType::kI32, DType::kI64});
  expect_present("out", out);
  expect_dtype("out", out, {constants_.dtype});
  expect_shape("out", out, row_ids.shape.plus({constants_.shape.row_width}),
               "the ids' shape plus the row width");
  const int64_t count = row_ids.elements();
  if (count == 0) return;

  const Lease work(*this, stream);
  const Tensor dense_ids = work->staging.make_contiguous(row_ids);
  check_row_ids(dense_ids, constants_.table_rows);
  const IntArray ids = work->staging.input("row_ids", dense_ids, work.queue()).ints();
  const Address rows = work->staging.output("out", out).data;
  RowRequest request{table_->in_place(count)};
  if (request.view == nullptr) request = work.gatherer().gather(ids, count, work.queue());
  request.ids = ids;
  work->pass->lookup(request, count, rows, work.queue());
  work.finish(request.failed);
}

void Layer::check(engram_stream stream) {
  const Fault fault = device_layer_->take_fault(queue(stream));
  table_->check();
  throw_if(fault);
}

}  // namespace engram
