#include "checkpoint/checkpoint.hpp"

#include "base/error.hpp"
#include "checkpoint/containers/onnx.hpp"
#include "checkpoint/families/converted.hpp"
#include "checkpoint/families/registry.hpp"
#include "checkpoint/families/side_tables.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/token_map.hpp"
#include "description/projection_weights.hpp"
#include "formats/read_plane.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

/// One layer of an open checkpoint, of which `parts` are to be read.
struct LayerReader {
  const Container& container;
  const Family& family;
  int32_t layer;

  LayerReader(const Container& opened, std::optional<int32_t> wanted, unsigned parts)
      : container(opened),
        family(family_of(opened)),
        layer(choose_layer(family.layers(opened), wanted)) {
    expect_parts(container, family, parts);
    if (!family.settings.empty()) {
      expect_known_settings(container, family.settings_prefix, family.settings, parts);
    }
  }

  template <class Description>
  void expect_valid(const Description& description) const {
    try {
      validate(description, ENGRAM_ERROR_CHECKPOINT);
    } catch (const Error& error) {
      bad_checkpoint("{}: {}", container.path, error.what());
    }
  }

  TableShape table_shape() const {
    return family.table_shape != nullptr ? family.table_shape(container, layer) : TableShape{};
  }

  /// Derived sizes that leave rows unused are those of another config, and name wrong rows.
  void expect_no_spare_rows(const StoredMatrix& table, const TableShape& shape) const {
    if (table.rows <= shape.most_rows) return;
    bad_checkpoint("{}: the table has {} rows, but {} give it {}", container.path, table.rows,
                   shape.derived_from, shape.most_rows);
  }

  TableDescription table() const {
    const TableShape shape = table_shape();
    TableDescription table = family.table(container, layer, shape);
    expect_no_spare_rows(table.matrix, shape);
    return table;
  }

  /// All but the token map and the norms' 1, which inspecting must not depend on.
  LayerDescription describe(const StoredMatrix* given) const {
    LayerDescription d{.layer = layer, .hash = family.hash(container, layer)};
    if (given != nullptr) expect_no_spare_rows(*given, table_shape());
    TableDescription rows = given != nullptr ? TableDescription{.matrix = *given} : table();
    d.table = std::move(rows.matrix);
    d.own_overlay = std::move(rows.own_overlay);
    family.mixer(container, d);
    expect_valid(d);
    return d;
  }

  void map_tokens(HashDescription& hash, const CheckpointSource& source) const {
    if (family.compressed_size != nullptr) {
      add_token_map(hash, family.compressed_size(container), source.token_map, container.folder);
    } else if (!source.token_map.empty()) {
      bad_value("token_map: one was given, but {} takes none", source.path);
    }
  }
};

void expect_no_tensor(const CheckpointSource& source) {
  if (!source.tensor) return;
  bad_value("tensor: found '{:.200}', but only a table can be read from a named tensor",
            *source.tensor);
}

TableDescription named_table(const Container& container, const std::string& name) {
  TableDescription table{.family = kMatrixFamily, .layer = -1};
  if (read_converted_matrix(container, name, table)) return table;
  std::optional<StoredMatrix> of_graph = read_onnx_matrix(container, name);
  table.matrix = of_graph ? *std::move(of_graph) : read_named_matrix(container, name);
  table.dtype = dtype_of(table.matrix, stated_dtype(container));
  return table;
}

/// A table alone needs no hash, so one that is missing or refused is merely not known.
template <class Read>
HashDescription if_readable(Read read) {
  try {
    return read();
  } catch (const Error&) {
    return {};
  }
}

TableDescription table_in(const Container& container, std::optional<int32_t> layer) {
  TableDescription table;
  if (const auto name = lone_table(container, layer)) {
    table = named_table(container, *name);
    table.layer = layer_in(*name).value_or(-1);
  } else {
    table = LayerReader(container, layer, kTablePart).table();
    table.hash = if_readable([&] {
      return LayerReader(container, table.layer, kHashPart).family.hash(container, table.layer);
    });
  }
  if (table.hash.sizes.empty()) {
    table.hash = if_readable([&] { return exl3_hash_constants(container, table.layer); });
  }
  return table;
}

/// Backends hold an FP8 projection as it is, and any other in the layer's type.
int64_t weight_bytes(const LayerDescription& d) {
  return projection_bytes(d.mixer, d.dtype) +
         bytes_of(DType::kF32, std::ssize(d.mixer.bias) + std::ssize(d.mixer.conv) +
                                   std::ssize(d.mixer.row_norm) + std::ssize(d.mixer.value_norm) +
                                   std::ssize(d.mixer.stream_offsets) +
                                   (d.mixer.conv.empty() ? 2 : 3) * d.mixer.shape.channels());
}

JsonObject converted_bytes(const StoredMatrix& table) {
  JsonObject sizes;
  for (const RowFormat& format : table_types(table.format.width)) {
    if (fits_width(format)) sizes.set(name_of(format), table.rows * row_bytes(format));
  }
  return sizes;
}

void add_summary(const HashDescription& hash, const StoredMatrix& table, JsonObject& summary) {
  summary.set("multipliers", hash.multipliers)
      .set("head_sizes", hash.sizes)
      .set("table_format", name_of(table.format))
      .set("table_rows", table.rows)
      .set("table_shards", static_cast<int64_t>(table.shards.size()))
      .set("table_bytes", table.bytes());
}

JsonObject summary_of(const std::string& name, const TableDescription& table) {
  JsonObject summary;
  summary.set("tensor", name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name)
      .set("row_width", table.matrix.format.width);
  add_summary(table.hash, table.matrix, summary);
  summary.set("converted_bytes", converted_bytes(table.matrix));
  return summary;
}

JsonObject summary_of(const LayerDescription& d) {
  JsonObject summary;
  summary.set("layer", d.layer)
      .set("dtype", name_of(d.dtype))
      .set("streams", d.mixer.shape.streams)
      .set("width", d.mixer.shape.width)
      .set("order", d.mixer.shape.order)
      .set("heads", d.mixer.shape.heads())
      .set("row_width", d.mixer.shape.row_width)
      .set("conv_kernel", d.mixer.shape.conv_kernel)
      .set("dilation", d.mixer.shape.dilation)
      .set("vocab_size", d.hash.vocab_size);
  add_summary(d.hash, d.table, summary);
  summary.set("projection_format", name_of(d.mixer.projection[0].format))
      .set("weight_bytes", weight_bytes(d))
      .set("memory_bytes", weight_bytes(d) + d.table.bytes())
      .set("converted_bytes", converted_bytes(d.table));
  return summary;
}

}  // namespace

LayerDescription read_checkpoint(const CheckpointSource& source, const StoredMatrix* table) {
  expect_no_tensor(source);
  const Container container = open_container(source.path);
  if (!tables_alone(container).empty()) throw TablesAlone(container);
  const LayerReader reader(container, source.layer,
                           table != nullptr ? kHashPart | kMixerPart : kAllParts);
  LayerDescription d = reader.describe(table);
  const auto mark = reader.family.norm_mark;
  make_norms_whole(d.mixer, mark != nullptr ? mark(container, d.layer) : whole_by_format(),
                   source.zero_centered_norms, container.path);
  reader.map_tokens(d.hash, source);
  for (StoredMatrix& part : d.mixer.projection) part = in_memory(part);
  return d;
}

TableDescription read_table(const CheckpointSource& source) {
  if (source.tensor && source.layer) {
    bad_value("layer: found {}, but it must be left out when a tensor is named", *source.layer);
  }
  const Container container = open_container(source.path);
  return source.tensor ? named_table(container, *source.tensor) : table_in(container, source.layer);
}

HashDescription read_hash(const CheckpointSource& source) {
  expect_no_tensor(source);
  const Container container = open_container(source.path);
  const LayerReader reader(container, source.layer, kHashPart);
  HashDescription hash = reader.family.hash(container, reader.layer);
  reader.expect_valid(hash);
  reader.map_tokens(hash, source);
  return hash;
}

std::string inspect_checkpoint(const CheckpointSource& source) {
  expect_no_tensor(source);
  Container container = open_container(source.path);
  container.shapes_only = true;
  JsonObject result;
  result.set("container", container.kind);
  if (const Names names = tables_alone(container); !names.empty()) {
    result.set("family", kMatrixFamily).set("layers", Names{});
    if (source.layer) table_in(container, source.layer);  // refuses a layer that is not there
    for (const std::string& name : names) {
      const std::optional<int32_t> layer = layer_in(name) ? layer_in(name) : source.layer;
      if (source.layer && layer != source.layer && names.size() > 1) continue;
      result.append("tables", summary_of(name, table_in(container, layer)));
    }
    return result.dump(2);
  }
  std::vector<int64_t> layers = family_of(container).layers(container);
  if (source.layer) layers = {choose_layer(layers, source.layer)};
  for (const int64_t layer : layers) {
    const LayerDescription description =
        LayerReader(container, static_cast<int32_t>(layer), kAllParts).describe(nullptr);
    result.set("family", description.family).append("layers", summary_of(description));
  }
  return result.dump(2);
}

}  // namespace engram
