#include "backends/webgpu/table/lookup.hpp"

#include <algorithm>

#include "backends/webgpu/fault_flag.hpp"
#include "formats/registry.hpp"

namespace engram::webgpu {
namespace {

constexpr std::array<std::string_view, kPlanes> kPlaneNames = {"codes", "scales", "biases"};

/// For a kernel that includes table/table_window.
void run_on_table(const Device& device, Dispatch& dispatch, const RowView& view, int64_t threads) {
  dispatch.set_words("strides", vec4(view.strides[0], view.strides[1], view.strides[2]))
      .set("is_first", 1);
  if (view.rows == 0) return dispatch.run_threads(threads);
  const int64_t size = device.fit("a row of the table", std::ranges::max(view.strides));
  const int64_t block_rows = view.blocks.size() == 1 ? view.rows : view.block_rows;
  for_each_window(view.rows, block_rows, [&](Window block) {
    for_each_window(block.count, size, [&](Window part) {
      for (int p = 0; p < kPlanes; ++p) {
        const int64_t bytes = plane_bytes(view.format, p);
        if (bytes == 0) continue;
        const Address plane = view.blocks[block.first / block_rows][p];
        dispatch.bind(kPlaneNames[p], plane + part.first * view.strides[p],
                      (part.count - 1) * view.strides[p] + bytes);
      }
      dispatch.set("window_first", view.first_row + block.first + part.first)
          .set("window_rows", part.count)
          .run_threads(threads);
      dispatch.set("is_first", 0);
    });
  });
}

int64_t out_bytes(const Lookup& lookup) {
  const RowFormat& format = lookup.source.view->format;
  return lookup.dtype == DType::kU8 ? row_bytes(format) : bytes_of(lookup.dtype, format.width);
}

/// Of a stored row, with each plane filled up to whole words.
int64_t words_of(const RowFormat& format) {
  int64_t words = 0;
  for (int p = 0; p < kPlanes; ++p) words += ceil_div(plane_bytes(format, p), 4);
  return words;
}

Dispatch copy_kernel(Commands& commands, const Lookup& lookup) {
  const RowFormat& format = lookup.source.view->format;
  return commands.kernel("table/copy_rows")
      .set_words("plane_bytes", vec4(plane_bytes(format, kCodes), plane_bytes(format, kScales),
                                     plane_bytes(format, kBiases)))
      .set("bad_word", lookup.marks_bad_stored_rows() ? -1 : 0);
}

Dispatch dequantize_kernel(Commands& commands, const Lookup& lookup) {
  const RowFormat& format = lookup.source.view->format;
  const OverlayView& overlay = lookup.source.overlay;
  return commands
      .kernel("table/lookup", {dtype_choice(lookup.dtype),
                               access_choice(lookup.dtype, format.width, {lookup.out}),
                               {"FORMAT", entry_of(format.encoding).shader}})
      .bind("constants", format.constants, format.constant_bytes)
      .bind("overlay", overlay.index.data, overlay.bytes)
      .set("overlay_bits", overlay.index.bits)
      .set("overlay_values", overlay.index.values_offset() / 4)
      .set("constant_bytes", format.constant_bytes)
      .set("code_bits", format.bits)
      .set("group_size", format.group)
      .set("scale_type", static_cast<int64_t>(format.scale_type))
      .set("scale_bytes", bytes_of(format.scale_type))
      .set("width", format.width)
      .set_float("tensor_scale", format.scale);
}

}  // namespace

void look_up(Commands& commands, const Lookup& lookup, Window rows) {
  const RowSource& source = lookup.source;
  const RowFormat& format = source.view->format;
  const bool stored = lookup.dtype == DType::kU8;
  Dispatch kernel = stored ? copy_kernel(commands, lookup) : dequantize_kernel(commands, lookup);
  kernel.bind("faults", lookup.faults, sizeof(FaultWords))
      .bind("ids", source.ids, rows.count)
      .bind("rows", lookup.out, rows.count * out_bytes(lookup))
      .set("held_first", source.held.first)
      .set("held_rows", source.held.count)
      .set("table_rows", source.held.total)
      .set("gathered", source.kind == RowSource::Kind::kGathered)
      .set("first_index", rows.first);
  run_on_table(commands.device(), kernel, *source.view,
               rows.count * (stored ? words_of(format) : quads_of(format.width)));
}

void WebGpuTable::lookup(const Lookup& lookup, Queue /*queue*/) const {
  const int64_t bytes = out_bytes(lookup);
  const int64_t id_bytes = lookup.source.ids.element_bytes;
  Commands commands(device_);
  for_each_window(lookup.count, device_.fit("a row", std::max(bytes, id_bytes)), [&](Window rows) {
    Lookup part = lookup;
    part.source.ids.data.offset += rows.first * id_bytes;
    part.out.offset += rows.first * bytes;
    look_up(commands, part, rows);
  });
  commands.submit();
}

}  // namespace engram::webgpu
