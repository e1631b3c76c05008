#include "runtime/stored_rows.hpp"

#include "base/error.hpp"
#include "table/layout.hpp"

namespace engram {
namespace {

/// Puts the planes of each gathered row side by side.
void join_planes(Memory& device, const RowView& view, Address out, Queue queue) {
  const int64_t bytes = row_bytes(view.format);
  for (int64_t first = 0; first < view.rows; first += view.shard_rows) {
    const int64_t rows = std::min(view.shard_rows, view.rows - first);
    Address to = out + first * bytes;
    for (int p = 0; p < kPlanes && view.strides[p] > 0; ++p) {
      const Tensor plane = Tensor::dense(view.shards[first / view.shard_rows][p], DType::kU8,
                                         {rows, view.strides[p]}, device.place());
      device.copy({to, DType::kU8, device.place(), plane.shape, {bytes, 1}}, plane, queue);
      to = to + view.strides[p];
    }
  }
}

/// Valid until this thread asks again.
const RowView& view_of_joined(const RowFormat& format, Address data, int64_t count,
                              int64_t max_shard_bytes) {
  thread_local RowView view;
  const int64_t bytes = row_bytes(format);
  view.format = format;
  view.rows = count;
  view.shard_rows = aligned_shard_rows(format, count, max_shard_bytes);
  view.shards.clear();
  for (int64_t first = 0; first < count; first += view.shard_rows) {
    auto& planes = view.shards.emplace_back();
    Address at = data + first * bytes;
    for (int p = 0; p < kPlanes; ++p) {
      const int64_t size = plane_bytes(format, p);
      view.strides[p] = size > 0 ? bytes : 0;
      planes[p] = size > 0 ? at : Address{};
      at = at + size;
    }
  }
  return view;
}

}  // namespace

void lookup_stored(Layer& layer, const Tensor& row_ids, const Tensor& out, engram_stream stream) {
  expect_present("row_ids", row_ids);
  expect_dtype("row_ids", row_ids, {DType::kI32, DType::kI64});
  expect_present("out", out);
  expect_dtype("out", out, {DType::kU8});
  expect_shape("out", out, row_ids.shape.plus({row_bytes(layer.table().format())}),
               "the ids' shape plus the bytes of a stored row");
  const int64_t count = row_ids.elements();
  if (count == 0) return;

  const Layer::Lease work(layer, stream);
  const Tensor dense_ids = work->staging.make_contiguous(row_ids);
  check_row_ids(dense_ids, layer.constants().table_rows);
  const IntArray ids = work->staging.input("row_ids", dense_ids, work.queue()).ints();
  const Address rows = work->staging.output("out", out).data;
  Backend& device = layer.backend();
  RowRequest request{device.place().is_host() ? nullptr : layer.table().in_place(count)};
  if (request.view != nullptr) {
    device.copy_rows(*request.view, ids, count, rows, work.queue());
  } else {
    request = work.gatherer().gather(ids, count, work.queue());
    join_planes(device, *request.view, rows, work.queue());
  }
  work.finish(request.failed);
}

void dequantize(Layer& layer, const Tensor& stored, const Tensor& out, engram_stream stream) {
  const RowFormat& format = layer.table().format();
  expect_present("stored", stored);
  expect_dtype("stored", stored, {DType::kU8});
  const Shape rows = stored.shape.slice(0, std::max(0, stored.rank() - 1));
  expect_shape("stored", stored, rows.plus({row_bytes(format)}),
               "any shape plus the bytes of a stored row");
  expect_present("out", out);
  expect_dtype("out", out, {layer.constants().dtype});
  expect_shape("out", out, rows.plus({format.width}), "the rows' shape plus the row width");
  const int64_t count = rows.elements();
  if (count == 0) return;

  const Layer::Lease work(layer, stream);
  const RowView& view =
      view_of_joined(format, work->staging.input("stored", stored, work.queue()).data, count,
                     layer.backend().max_buffer_bytes());
  work->pass->lookup({.view = &view, .gathered = true}, count,
                     work->staging.output("out", out).data, work.queue());
  work->staging.finish(work.queue());
}

}  // namespace engram
