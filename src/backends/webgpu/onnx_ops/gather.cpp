#include <algorithm>

#include "backends/webgpu/onnx_ops/operators.hpp"
#include "base/error.hpp"

namespace engram::webgpu {
namespace {

// These keep the shaders' positions within 32 bits.
constexpr int64_t kMaxSlices = std::numeric_limits<int32_t>::max() - 1;
constexpr int64_t kMaxInner = int64_t{1} << 28;
constexpr int64_t kMaxWindowSlices = int64_t{1} << 28;
constexpr int32_t kMaxShift = 31;

/// Binds `count` codes from code `first` on. Gives the first one's bit in its byte.
int64_t bind_codes(Dispatch& gather, std::string_view name, Address codes, int64_t bits,
                   Window range) {
  const int64_t first_bit = range.first * bits % 8;
  gather.bind(name, codes + range.first * bits / 8, ceil_div(first_bit + range.count * bits, 8));
  return first_bit;
}

void bind_slices(Dispatch& gather, const GatherOp& op, Window slices) {
  const Window codes{slices.first * op.inner, slices.count * op.inner};
  gather.set("first_bit", bind_codes(gather, "data", op.data, op.bits, codes))
      .set("first_slice", slices.first)
      .set("window_slices", slices.count);
}

/// How many slices, each with that many bits of some array, a window has.
int64_t fit_slices(const Device& device, int64_t bits) {
  return std::min(kMaxWindowSlices, device.fit("data: one slice", ceil_div(bits, 8), 2) - 1);
}

/// Calls `run` with each window of the output's slices bound.
template <class Run>
void for_each_output(const Device& device, Dispatch& gather, const GatherOp& op, const Run& run) {
  const int64_t bytes = bytes_of(op.dtype, op.inner);
  const int64_t size =
      device.fit("output: one slice", std::max<int64_t>(bytes, op.indices.element_bytes));
  for_each_window(op.outer * op.count, size, [&](Window slices) {
    gather.bind("gathered", op.output + slices.first * bytes, slices.count * bytes);
    run(slices);
  });
}

void gather_rows(const Device& device, Dispatch& gather, const GatherOp& op) {
  const GatherAxis& row = op.row;
  const int64_t blocks = ((op.inner - 1) >> row.shift) + 1;
  const auto entries = [&](Window rows, int64_t stride) {
    return Window{rows.first * stride, (rows.count - 1) * stride + blocks};
  };
  gather.set("scale_stride", row.scale_stride)
      .set("zero_stride", row.zero_stride)
      .set("block_shift", std::min(row.shift, kMaxShift));
  const int64_t bits = std::max(op.inner * op.bits, blocks * bits_of(op.dtype));
  for_each_window(op.rows, fit_slices(device, bits), [&](Window rows) {
    bind_slices(gather, op, rows);
    bind_codes(gather, "scales", op.scales, bits_of(op.dtype), entries(rows, row.scale_stride));
    const Window zeros = entries(rows, row.zero_stride);
    gather.set("first_zero",
               bind_codes(gather, "zero_points", op.zero_points, op.bits, zeros) / op.bits);
    for_each_output(device, gather, op, [&](Window out) {
      gather.bind("indices", op.indices, out.count, out.first)
          .run_threads(out.count * ceil_div(op.inner, 8));
    });
  });
}

void set_axes(Dispatch& gather, const GatherOp& op) {
  std::array<Vec4, kMaxGatherRank> axes{};
  std::array<Vec4, kMaxGatherRank> strides{};
  int rank = 0;
  int64_t step = 1;  // codes from one position of the axis to the next
  for (int i = op.rank - 1; i >= 0; step *= op.axes[i--].size) {
    const GatherAxis& axis = op.axes[i];
    if (axis.size == 1 || (axis.scale_stride == 0 && axis.zero_stride == 0)) continue;
    const bool of_slices = step >= op.inner;
    axes[rank] = vec4(of_slices ? step / op.inner : step, axis.size,
                      std::min(axis.shift, kMaxShift), of_slices);
    strides[rank++] = vec4(axis.scale_stride, axis.zero_stride);
  }
  gather.set_words("axes", axes).set_words("strides", strides).set("rank", rank);
}

void gather_any(const Device& device, Dispatch& gather, const GatherOp& op) {
  set_axes(gather, op);
  gather.bind("indices", op.indices, op.count)
      .bind("scales", op.scales, bytes_of(op.dtype, op.scale_count))
      .bind("zero_points", op.zero_points, op.zero_bytes)
      .set("count", op.count);
  for_each_window(op.outer * op.rows, fit_slices(device, op.inner * op.bits), [&](Window slices) {
    bind_slices(gather, op, slices);
    for_each_output(device, gather, op, [&](Window out) {
      gather.set("first_output", out.first).run_threads(out.count * quads_of(op.inner));
    });
  });
}

}  // namespace

void WebGpuOperators::gather(const GatherOp& op, const OperatorRun& /*run*/) const {
  const int64_t slices = op.outer * std::max(op.rows, op.count);
  if (slices > kMaxSlices || op.inner > kMaxInner) {
    bad_value("data: WebGPU gathers at most {} slices of {} elements, but these are {} of {}",
              kMaxSlices, kMaxInner, slices, op.inner);
  }
  Commands commands(device_);
  Dispatch gather =
      commands.kernel(op.whole_rows ? "onnx_ops/gather_rows" : "onnx_ops/gather_any",
                      {dtype_choice(op.dtype), access_choice(op.dtype, op.inner, {op.output})});
  gather.set("rows", op.rows)
      .set("inner", op.inner)
      .set("code_type", static_cast<int64_t>(op.code_type))
      .set("code_bits", op.bits)
      .set_float("default_zero", static_cast<float>(op.default_zero));
  (op.whole_rows ? gather_rows : gather_any)(device_, gather, op);
  commands.submit();
}

}  // namespace engram::webgpu
