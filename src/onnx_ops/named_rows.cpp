#include "onnx_ops/named_rows.hpp"

#include "base/threads.hpp"

namespace engram {
namespace {

bool has_rows(const Tensor& tensor) { return tensor && tensor.shape[0] > 1; }

/// For 4-bit rows of odd length. Two rows share a byte, so one thread copies them all.
void copy_nibble_rows(const Tensor& to, const Tensor& from, const GatherOp& op) {
  const int64_t length = to.strides[0];
  auto* bytes = to.data.as<uint8_t>();
  memset(bytes, 0, to.bytes());
  for (int64_t i = 0; i < op.count; ++i) {
    const int64_t row = op.row_at(i);
    for (int64_t k = 0; row >= 0 && k < length; ++k) {
      const int64_t at = i * length + k;
      bytes[at / 2] |= packed_code(from.data.as<const uint8_t>(), 4, row * length + k)
                       << (at % 2 * 4);
    }
  }
}

void copy_byte_rows(const Tensor& to, const Tensor& from, const GatherOp& op, int threads) {
  constexpr int64_t kRowsInTask = 512;
  constexpr int64_t kRowsAhead = 8;
  const int64_t row_bytes = bytes_of(to.dtype, to.strides[0]);
  const int64_t step = from.strides[0] * bits_of(from.dtype) / 8;
  const auto first_row = [](Tensor tensor) {
    tensor.shape[0] = 1;
    return tensor;
  };
  const bool rows_are_contiguous = first_row(from).is_contiguous();
  parallel_ranges(threads, op.count, kRowsInTask, [&](int64_t begin, int64_t end) {
    Tensor target = first_row(to);
    Tensor source = first_row(from);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t ahead = op.row_at(std::min(i + kRowsAhead, end - 1));
      if (ahead >= 0) __builtin_prefetch((from.data + ahead * step).as<void>());
      const int64_t row = op.row_at(i);
      if (row < 0) continue;
      target.data = to.data + i * row_bytes;
      source.data = from.data + row * step;
      if (rows_are_contiguous) {
        memcpy(target.data.as<void>(), source.data.as<void>(), row_bytes);
      } else {
        copy_on_host(target, source);
      }
    }
  });
}

Tensor copy_rows(const Tensor& from, const GatherOp& op, Staging& staging, int threads) {
  if (!has_rows(from)) return from;
  Tensor like = from;
  like.shape[0] = op.count;
  const Tensor to = staging.host_like(like);
  if (to.strides[0] * bits_of(to.dtype) % 8 != 0) {
    copy_nibble_rows(to, from, op);
  } else {
    copy_byte_rows(to, from, op, threads);
  }
  return to;
}

}  // namespace

bool can_copy_named_rows(const GatherArgs& args, const GatherOp& op) {
  const auto is_readable = [](const Tensor& t) { return !has_rows(t) || t.place.is_host(); };
  return args.gather_axis % op.rank == 0 && args.quantize_axis % op.rank != 0 && op.inner > 0 &&
         op.count > 0 && op.count < op.rows && is_readable(args.data) && is_readable(args.scales) &&
         is_readable(args.zero_points);
}

GatherArgs copy_named_rows(const GatherArgs& args, const GatherOp& op, Staging& staging,
                           int threads) {
  GatherArgs rows = args;
  rows.data = copy_rows(args.data, op, staging, threads);
  rows.scales = copy_rows(args.scales, op, staging, threads);
  rows.zero_points = copy_rows(args.zero_points, op, staging, threads);
  rows.indices = staging.host_like(Tensor::dense({}, DType::kI64, args.indices.shape));
  auto* indices = rows.indices.data.as<int64_t>();
  // An index out of range stays so, and its row, which was not copied, is never read.
  for (int64_t i = 0; i < op.count; ++i) indices[i] = op.row_at(i) < 0 ? op.count : i;
  return rows;
}

}  // namespace engram
