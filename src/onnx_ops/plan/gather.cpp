#include <bit>

#include "base/error.hpp"
#include "onnx_ops/plan/plan.hpp"

namespace engram {
namespace {

constexpr int32_t kOneBlock = 62;  // the shift of a block that no axis outgrows

bool is_integer(DType type) {
  return type == DType::kU8 || type == DType::kU4 || type == DType::kI4;
}

int axis_of(std::string_view name, int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) {
    bad_value("{}: {} is not from {} to {}, as data has {} axes", name, axis, -rank, rank - 1,
              rank);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

void plan_codes(const GatherArgs& args, GatherOp& op) {
  const DType type = args.data.dtype;
  op.code_type = type == DType::kU4 ? DType::kU8 : type;
  op.bits = bits_of(type);
  if (type == DType::kU8) {
    if (args.bits != 2 && args.bits != 4 && args.bits != 8) {
      bad_value("bits: it is {}, but must be 2, 4 or 8 for uint8 data", args.bits);
    }
    op.bits = static_cast<int32_t>(args.bits);
    op.default_zero = 1 << (op.bits - 1);
  } else if (is_integer(type) && args.bits != 4) {
    bad_value("bits: it is {}, but must be 4 for {} data", args.bits, name_of(type));
  }
}

int32_t block_shift(const GatherArgs& args) {
  const bool may_be_zero = !is_integer(args.data.dtype);
  if (may_be_zero && args.block_size == 0) return kOneBlock;
  const auto size = static_cast<uint64_t>(args.block_size);
  if (args.block_size < 16 || !std::has_single_bit(size)) {
    bad_value("block_size: it is {}, but must be {}a power of two, 16 or more, for {} data",
              args.block_size, may_be_zero ? "0 or " : "", name_of(args.data.dtype));
  }
  return std::countr_zero(size);
}

/// `blocks` is the shape of scales that are broadcast nowhere.
void check_scales(const GatherArgs& args, const Shape& blocks, int quantize_axis) {
  const Shape& scales = args.scales.shape;
  if (is_integer(args.data.dtype)) {
    return expect_shape("scales", args.scales, blocks, "one for each block of data");
  }
  bool fits = scales.rank() == blocks.rank();
  for (int axis = 0; fits && args.scales.elements() != 1 && axis < blocks.rank(); ++axis) {
    fits = scales[axis] == blocks[axis] || (scales[axis] == 1 && axis != quantize_axis);
  }
  if (!fits) {
    bad_value(
        "scales: the shape is {}, but must be {} (one for each block of data), or have a 1 on any "
        "axis but {}, or on all",
        scales.text(), blocks.text(), quantize_axis);
  }
}

/// The zero points' shape in codes: a uint8 row is filled up to a whole byte.
Shape plan_zero_points(const GatherArgs& args, int64_t codes_per_element) {
  if (args.zero_points && !is_integer(args.data.dtype)) {
    bad_value("zero_points: it was given, but {} data has none", name_of(args.data.dtype));
  }
  Shape shape = args.scales.shape;
  int64_t& last = shape[shape.rank() - 1];
  last = ceil_div(last, codes_per_element);
  expect_dtype("zero_points", args.zero_points, {args.data.dtype});
  expect_shape("zero_points", args.zero_points, shape, "one for each scale, packed like data");
  last *= codes_per_element;
  return shape;
}

/// Finds whether the axes after the gathered one act as a single axis.
void plan_whole_rows(GatherOp& op, int gather_axis) {
  const GatherAxis& gathered = op.axes[gather_axis];
  if (op.outer != 1 || (gathered.shift != 0 && gathered.scale_stride != 0)) return;
  int32_t shift = kOneBlock;
  int64_t elements = 1;  // in the axes seen so far
  for (int axis = op.rank - 1; axis > gather_axis; --axis) {
    const GatherAxis& a = op.axes[axis];
    if (a.size == 1) continue;
    if (elements == 1 && a.scale_stride != 0) {
      if (a.shift == 0) return;
      shift = a.shift;
    } else if (shift == kOneBlock) {
      if (a.scale_stride != 0) return;
    } else {
      const int64_t blocks = elements >> shift;
      if (blocks << shift != elements || a.scale_stride != blocks || a.zero_stride != blocks)
        return;
    }
    elements *= a.size;
  }
  op.whole_rows = true;
  op.row = {op.inner, gathered.scale_stride, gathered.zero_stride, shift};
}

void plan_axes(const GatherArgs& args, const Shape& codes, int quantize_axis, GatherOp& op) {
  const int32_t shift = block_shift(args);
  Shape blocks = codes;
  blocks[quantize_axis] = ceil_div(codes[quantize_axis], int64_t{1} << shift);
  check_scales(args, blocks, quantize_axis);

  const Shape& scales = args.scales.shape;
  const Shape scale_strides = scales.row_major_strides();
  const Shape zero_strides =
      plan_zero_points(args, bits_of(args.data.dtype) / op.bits).row_major_strides();
  op.rank = codes.rank();
  for (int axis = 0; axis < op.rank; ++axis) {
    const bool varies = scales[axis] > 1;
    op.axes[axis] = {codes[axis], varies ? scale_strides[axis] : 0, varies ? zero_strides[axis] : 0,
                     axis == quantize_axis ? shift : 0};
  }
  op.scale_count = args.scales.elements();
  op.zero_bytes = args.zero_points.bytes();
}

void check_inputs(const GatherArgs& args) {
  expect_present("data", args.data);
  expect_dtype("data", args.data,
               {DType::kI4, DType::kU4, DType::kU8, DType::kE4M3, DType::kE4M3Fnuz, DType::kE5M2,
                DType::kE5M2Fnuz, DType::kE2M1});
  if (args.data.rank() < 1 || args.data.rank() > kMaxGatherRank) {
    bad_value("data: the shape is {}, but must have 1 to {} axes", args.data.shape.text(),
              kMaxGatherRank);
  }
  expect_present("indices", args.indices);
  expect_dtype("indices", args.indices, {DType::kI32, DType::kI64});
  if (args.data.rank() - 1 + args.indices.rank() > Shape::kMaxRank) {
    bad_value("indices: with the shape {}, the output would have more than the limit of {} axes",
              args.indices.shape.text(), +Shape::kMaxRank);
  }
  expect_floats("scales", args.scales);
  if (args.out_of_range != "zero" && args.out_of_range != "error") {
    bad_value("out_of_range: '{}' is unknown; it must be 'zero' or 'error'", args.out_of_range);
  }
}

}  // namespace

Plan<GatherOp> plan(const GatherArgs& args) {
  check_inputs(args);
  const int rank = args.data.rank();
  const int gather_axis = axis_of("gather_axis", args.gather_axis, rank);
  const int quantize_axis = axis_of("quantize_axis", args.quantize_axis, rank);
  GatherOp op;
  plan_codes(args, op);

  Shape codes = args.data.shape;
  if (args.data.dtype == DType::kU8) {
    if (gather_axis != 0) {
      bad_value("gather_axis: it is {}, but must be 0 for uint8 data", args.gather_axis);
    }
    codes[rank - 1] *= 8 / op.bits;
  }
  plan_axes(args, codes, quantize_axis, op);

  const Shape before = codes.slice(0, gather_axis);
  const Shape after = codes.slice(gather_axis + 1, rank);
  op.outer = before.elements();
  op.rows = codes[gather_axis];
  op.inner = after.elements();
  op.count = args.indices.elements();
  op.dtype = args.scales.dtype;
  plan_whole_rows(op, gather_axis);
  return {op, {Result{"output", op.dtype, before.plus(args.indices.shape).plus(after)}}};
}

}  // namespace engram
