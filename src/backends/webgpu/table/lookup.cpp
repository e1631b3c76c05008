#include "backends/webgpu/table/lookup.hpp"

#include <algorithm>

#include "backends/webgpu/hash/plan.hpp"

namespace engram::webgpu {
namespace {

constexpr std::array<std::string_view, kPlanes> kPlaneNames = {"codes", "scales", "biases"};

/// The file in shaders/formats.
std::string_view shader_of(Encoding encoding) {
  switch (encoding) {
    case Encoding::kF32: break;
    case Encoding::kF16: return "f16";
    case Encoding::kBf16: return "bf16";
    case Encoding::kFp8: return "fp8";
    case Encoding::kFp8Blocks: return "fp8_blocks";
    case Encoding::kFp4Blocks: return "fp4_blocks";
    case Encoding::kAffine: return "affine";
    case Encoding::kGgufQ4_0: return "q4_0";
    case Encoding::kGgufQ4_1: return "q4_1";
    case Encoding::kGgufQ5_0: return "q5_0";
    case Encoding::kGgufQ5_1: return "q5_1";
    case Encoding::kGgufQ8_0: return "q8_0";
    case Encoding::kGgufIq4Nl: return "iq4_nl";
    case Encoding::kGgufMxfp4: return "mxfp4";
  }
  return "f32";
}

/// For a kernel that includes table/table_window.
void run_on_table(const Device& device, Dispatch& dispatch, const RowView& view, int64_t threads) {
  dispatch.set_words("strides", vec4(view.strides[0], view.strides[1], view.strides[2]))
      .set("share_first", view.first_row)
      .set("share_rows", view.rows)
      .set("is_first", 1);
  if (view.rows == 0) return dispatch.run_threads(threads);
  const int64_t size = device.fit("a row of the table", std::ranges::max(view.strides));
  const int64_t shard_rows = view.shards.size() == 1 ? view.rows : view.shard_rows;
  for_each_window(view.rows, shard_rows, [&](Window shard) {
    for_each_window(shard.count, size, [&](Window part) {
      for (int p = 0; p < kPlanes; ++p) {
        const int64_t bytes = plane_bytes(view.format, p);
        if (bytes == 0) continue;
        const Address plane = view.shards[shard.first / shard_rows][p];
        dispatch.bind(kPlaneNames[p], plane + part.first * view.strides[p],
                      (part.count - 1) * view.strides[p] + bytes);
      }
      dispatch.set("window_first", view.first_row + shard.first + part.first)
          .set("window_rows", part.count)
          .run_threads(threads);
      dispatch.set("is_first", 0);
    });
  });
}

}  // namespace

void look_up(Commands& commands, const LayerConstants& layer, Address faults,
             const RowRequest& request, Window rows, Address out) {
  const RowView& view = *request.view;
  const RowFormat& format = view.format;
  Dispatch lookup =
      commands.kernel("table/lookup", {dtype_choice(layer.dtype),
                                       access_choice(layer.dtype, format.width, {out}),
                                       {"FORMAT", shader_of(format.encoding)}});
  lookup.bind("faults", faults, sizeof(FaultWords))
      .bind("ids", request.ids, rows.count)
      .bind("rows", out, bytes_of(layer.dtype, rows.count * format.width))
      .set("code_bits", format.bits)
      .set("group_size", format.group)
      .set("scale_type", static_cast<int64_t>(format.scale_type))
      .set("scale_bytes", bytes_of(format.scale_type))
      .set("table_rows", layer.table_rows)
      .set("gathered", request.gathered)
      .set("first_index", rows.first)
      .set("width", format.width)
      .set_float("tensor_scale", format.scale);

  run_on_table(commands.device(), lookup, view, rows.count * quads_of(format.width));
}

void copy_stored_rows(Device& device, const RowView& view, IntArray ids, int64_t count,
                      Address to) {
  Vec4 sizes{};
  int64_t words = 0;
  for (int p = 0; p < kPlanes; ++p) {
    sizes[p] = plane_bytes(view.format, p);
    words += ceil_div(sizes[p], 4);
  }
  const int64_t bytes = row_bytes(view.format);
  const int64_t size = device.fit("a stored row", std::max<int64_t>(bytes, ids.element_bytes));
  Commands commands(device);
  Dispatch copy = commands.kernel("table/copy_rows");
  copy.set_words("plane_bytes", sizes);
  for_each_window(count, size, [&](Window rows) {
    copy.bind("ids", ids, rows.count, rows.first)
        .bind("rows", to + rows.first * bytes, rows.count * bytes);
    run_on_table(device, copy, view, rows.count * words);
  });
  commands.submit();
}

}  // namespace engram::webgpu
