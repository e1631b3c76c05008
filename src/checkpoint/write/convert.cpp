#include "checkpoint/write/convert.hpp"

#include <utility>

#include "base/error.hpp"
#include "base/paths.hpp"
#include "checkpoint/containers/safetensors.hpp"
#include "checkpoint/families/converted.hpp"
#include "checkpoint/families/side_tables.hpp"
#include "checkpoint/overlay_file.hpp"
#include "checkpoint/write/exl3_file.hpp"
#include "checkpoint/write/source_guard.hpp"
#include "formats/encoding.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

JsonObject format_entry(const RowFormat& format, int64_t rows_per_scale) {
  JsonObject entry;
  entry.set("format", name_of(format))
      .set("group", format.group)
      .set("rows_per_scale", rows_per_scale);
  if (const char* type = entry_of(format.encoding).gguf.name) entry.set("gguf_type", type);
  return entry;
}

/// A disk delivers a whole row with one read. A single plane is that already.
bool joins_planes(const RowFormat& table) { return entry_of(table.encoding).planes > 1; }

JsonObject table_entry(const RowFormat& table) {
  const FormatEntry& known = entry_of(table.encoding);
  JsonObject entry = format_entry(table, 1);
  for (int p = 0; p < known.planes && joins_planes(table); ++p) {
    const char* name = known.has_own_names() ? known.tensor_names[p] : kConvertedPlanes[p] + 1;
    const DType dtype = p == kCodes ? known.code_type : table.scale_type;
    entry.append("planes", JsonObject()
                               .set("name", name)
                               .set("dtype", safetensors_name_of(dtype))
                               .set("bytes", plane_bytes(table, p)));
  }
  return entry;
}

/// Gives the name of the one tensor that has the rows.
std::string declare_table(const RowFormat& table, int64_t rows, SafetensorsWriter& writer) {
  if (!joins_planes(table)) return writer.declare("table", kConvertedPlanes, table, rows)[kCodes];
  std::string name = std::string("table") + kConvertedRows;
  writer.declare(name, DType::kU8, {rows, row_bytes(table)});
  return name;
}

/// All of a layer's header but its table.
void describe(const LayerDescription& d, JsonObject& header) {
  header.set("layer", d.layer)
      .set("streams", d.mixer.shape.streams)
      .set("width", d.mixer.shape.width)
      .set("order", d.mixer.shape.order)
      .set("heads_per_order", d.mixer.shape.heads_per_order)
      .set("conv_kernel", d.mixer.shape.conv_kernel)
      .set("dilation", d.mixer.shape.dilation)
      .set("vocab_size", d.hash.vocab_size)
      .set("eos_id", d.hash.eos)
      .set("fill_id", d.hash.fill)
      .set("mask_cuts_own_history", d.hash.mask_cuts_own_history)
      .set("epsilon", double{d.mixer.epsilon})
      .set("conv_epsilon", double{d.mixer.conv_epsilon});
  for (const StoredMatrix& part : d.mixer.projection) {
    header.append("projection", format_entry(part.format, part.rows_per_scale));
  }
}

void add_small_tensors(const LayerDescription& d, SafetensorsWriter& writer) {
  const auto add = [&](const char* name, DType dtype, const auto& values, Shape shape = {}) {
    if (shape.rank() == 0) shape = {std::ssize(values)};
    if (!values.empty()) writer.add(name, dtype, shape, values.data());
  };
  add("multipliers", DType::kI64, d.hash.multipliers);
  add("head_sizes", DType::kI64, d.hash.sizes);
  add("head_offsets", DType::kI64, d.hash.offsets);
  add("token_map", DType::kI32, d.hash.token_map);
  add("skipped_ids", DType::kI64, d.hash.skipped_ids);
  add("bias", DType::kF32, d.mixer.bias);
  add("key_norm", DType::kF32, d.mixer.key_norm, {d.mixer.shape.streams, d.mixer.shape.width});
  add("query_norm", DType::kF32, d.mixer.query_norm, {d.mixer.shape.streams, d.mixer.shape.width});
  add("conv_norm", DType::kF32, d.mixer.conv_norm, {d.mixer.shape.streams, d.mixer.shape.width});
  add("conv", DType::kF32, d.mixer.conv, {d.mixer.shape.channels(), d.mixer.shape.conv_kernel});
  add("row_norm", DType::kF32, d.mixer.row_norm, {d.mixer.shape.heads(), d.mixer.shape.row_width});
  add("value_norm", DType::kF32, d.mixer.value_norm);
  add("stream_offsets", DType::kF32, d.mixer.stream_offsets,
      {d.mixer.shape.streams, d.mixer.shape.width});
}

/// Declares all of a layer but its table, and gives the names of the projections' planes.
std::vector<PlaneNames> declare_layer(const LayerDescription& layer, SafetensorsWriter& writer) {
  add_small_tensors(layer, writer);
  std::vector<PlaneNames> projection;
  for (const StoredMatrix& part : layer.mixer.projection) {
    const std::string stem = fmt::format("projection.{}", projection.size());
    projection.push_back(
        writer.declare(stem, kConvertedPlanes, part.format, part.rows, part.rows_per_scale));
    writer.add(stem + ".scale", DType::kF32, {1}, &part.format.scale);
    writer.add_constants(stem, part);
  }
  return projection;
}

void write_projection(const LayerDescription& layer, const std::vector<PlaneNames>& names,
                      const SafetensorsWriter& writer) {
  for (size_t i = 0; i < names.size(); ++i) {
    for (int p = 0; p < kPlanes && !names[i][p].empty(); ++p) {
      writer.write(names[i][p], 0, layer.mixer.projection[i].shards[0][p].data.as<void>(),
                   writer.bytes_of(names[i][p]));
    }
  }
}

void add_trained_rows(const MergedOverlay& rows, int32_t width, SafetensorsWriter& writer) {
  const auto& [ids, values] = kOwnOverlayNames[1];
  const int64_t count = std::ssize(rows.ids);
  writer.add(std::string("table") + ids, DType::kI64, {count}, rows.ids.data());
  writer.add(std::string("table") + values, DType::kF32, {count, width}, rows.values.data());
}

bool fits_first_version(const LayerDescription& d) {
  return d.hash.skipped_ids.empty() && d.mixer.row_norm.empty() && d.mixer.value_norm.empty() &&
         d.mixer.stream_offsets.empty();
}

/// The names of the tensors that are written once the file is laid out.
struct LargeTensors {
  std::string rows;
  std::vector<PlaneNames> projection;
};

/// `layer` is null for a matrix alone.
LargeTensors lay_out(const TableDescription& source, const LayerDescription* layer,
                     const StoredMatrix& table, const MergedOverlay& trained,
                     SafetensorsWriter& writer) {
  const RowFormat& format = table.format;
  LargeTensors large{declare_table(format, table.rows, writer)};
  writer.add("table.scale", DType::kF32, {1}, &format.scale);
  writer.add_constants("table", table);
  if (!trained.ids.empty()) add_trained_rows(trained, format.width, writer);

  // The lowest version that describes the file, so that as many releases as possible open it.
  const bool is_first_version = layer != nullptr && fits_first_version(*layer) &&
                                !joins_planes(format) && !table.constants && trained.ids.empty();
  JsonObject header;
  header.set("version", is_first_version ? 1 : 2)
      .set("family", layer != nullptr ? source.family : kMatrixFamily)
      .set("dtype", name_of(source.dtype))
      .set("row_width", format.width)
      .set("table", table_entry(format));
  if (layer != nullptr) {
    describe(*layer, header);
    large.projection = declare_layer(*layer, writer);
  }
  writer.lay_out(JsonObject().set(kConvertedKey, header.dump()));
  return large;
}

bool is_for_exllamav3(const std::string& target, const RowFormat& source,
                      const std::optional<std::string>& type) {
  const RowFormat format = type ? format_named(*type, source.width) : source;
  if (file_name_of(target) != kExl3File) return false;
  if (format.encoding != Encoding::kExl3 && is_listed(parent_of(target) + "config.json")) {
    bad_value(
        "{}: in a model's folder this name is for exllamav3's file, which cannot hold {}; name a "
        "table_type from trellis2 to trellis8",
        target, name_of(format));
  }
  return format.encoding == Encoding::kExl3;
}

void expect_no_overlay_at(const std::string& target, const std::vector<Overlay>& overlays) {
  for (const Overlay& overlay : overlays) {
    if (overlay.path.empty() || !is_same_file(overlay.path, target)) continue;
    bad_value("{}: this is the overlay's file, but the output must be another", target);
  }
}

void expect_no_layer_options(const CheckpointSource& source) {
  if (source.token_map.empty() && !source.zero_centered_norms) return;
  bad_value("{}: it concerns a layer, and must be left out for a matrix alone",
            source.token_map.empty() ? "zero_centered_norms" : "token_map");
}

/// Absent if a matrix alone is to be converted: one that is named, or all that the file has.
std::optional<LayerDescription> layer_of(const CheckpointSource& source) {
  if (source.tensor) return {};
  try {
    return read_checkpoint(source);
  } catch (const TablesAlone&) {
    return {};
  }
}

}  // namespace

ConvertReport convert_checkpoint(const CheckpointSource& source, const std::string& target,
                                 const ConvertOptions& options) {
  const std::optional<LayerDescription> layer = layer_of(source);
  if (!layer) expect_no_layer_options(source);
  const TableDescription table = layer ? table_of(*layer) : read_table(source);

  const bool exports = is_for_exllamav3(target, table.matrix.format, options.rows.table_type);
  if (exports) expect_exl3_source(table, target);

  // Requantizing rounds away most of a small change, so a checkpoint's trained rows stay beside the
  // table, unless merging is asked for or the file has no place for them.
  MergedOverlay merged = merge_overlays(table.identity(), table.own_overlay, options.overlays);
  const MergedOverlay apart =
      options.overlays.empty() && !exports ? std::exchange(merged, {}) : MergedOverlay{};
  Requantizer rows(table.matrix, merged, options.rows);

  expect_fit_target(source.path, target);
  expect_no_overlay_at(target, options.overlays);
  OutputFile file(target, options.overwrite, rows.searches());
  file.expect_room(rows.target().bytes());
  rows.fit(table.hash.offsets);

  SafetensorsWriter writer(file);
  const LargeTensors large =
      exports ? LargeTensors{lay_out_exl3_file(table, rows.target(), writer)}
              : lay_out(table, layer ? &*layer : nullptr, rows.target(), apart, writer);
  std::optional<Journal> journal;
  if (rows.searches()) journal.emplace(file, writer, rows.fingerprint());
  writer.write_front();
  if (layer) write_projection(*layer, large.projection, writer);
  const ConvertReport report = rows.write(writer, large.rows, journal ? &*journal : nullptr);
  if (journal) {
    journal->finish();
  } else {
    writer.seal();
    file.commit();
  }
  return report;
}

}  // namespace engram
