#include "checkpoint/families/converted.hpp"

#include "base/error.hpp"
#include "checkpoint/containers/safetensors.hpp"
#include "checkpoint/families/side_tables.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/overlay_file.hpp"
#include "checkpoint/small_weights.hpp"

namespace engram {
namespace {

bool recognises(const Container& container) { return container.metadata[kConvertedKey].is_text(); }

Json header_of(const Container& container) {
  const Json header = Json::parse(container.metadata[kConvertedKey].text(), container.path);
  const int64_t version = header["version"].integer(1, INT32_MAX);
  if (version > kConvertedVersion) {
    bad_checkpoint(
        "{}: the file has version {}, but this release reads up to {}; update FlashEngram",
        container.path, version, kConvertedVersion);
  }
  return header;
}

std::vector<int64_t> layers(const Container& container) {
  if (is_converted_matrix(container)) throw TablesAlone(container);
  return {header_of(container)["layer"].integer(0, INT32_MAX)};
}

MatrixParts parts_of(const Container& container, const std::string& stem, const Json& format,
                     int64_t width) {
  const std::optional<MatrixParts> named = find_named_parts(container, stem + '.');
  MatrixParts parts = named ? *named
                            : MatrixParts{container.get(stem + kConvertedPlanes[kCodes]),
                                          container.find(stem + kConvertedPlanes[kScales]),
                                          container.find(stem + kConvertedPlanes[kBiases])};
  parts.scale = read_floats(container.get(stem + ".scale"), 1)[0];
  parts.constant = [&container, stem](const std::string& leaf) {
    return container.get(stem + '.' + leaf);
  };
  parts.block_rows = format["rows_per_scale"].integer(1, INT64_MAX / 2);
  parts.block_columns = format["group"].integer(0, INT32_MAX);
  if (format["gguf_type"]) view_as_blocks(parts.codes, format["gguf_type"].text(), width);
  // Under the usual names, bytes without biases are always FP4, whatever the type of their scales.
  StoredTensor& codes = parts.codes;
  if (!named && codes.dtype == DType::kU8 && !parts.biases && codes.shape.rank() == 2) {
    codes.dtype = DType::kE2M1;
    codes.shape[1] *= 2;
  }
  return parts;
}

LayerShape shape_of(const Json& header) {
  const LayerShape shape{size_of(header["streams"]),
                         size_of(header["width"]),
                         size_of(header["order"]),
                         size_of(header["heads_per_order"]),
                         size_of(header["row_width"]),
                         static_cast<int32_t>(header["conv_kernel"].integer(0, INT32_MAX)),
                         size_of(header["dilation"])};
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  return shape;
}

DType layer_dtype(const Json& header) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBf16}) {
    if (header["dtype"].text() == name_of(dtype)) return dtype;
  }
  bad_checkpoint("{} must be float32, bfloat16 or float16", header["dtype"].where());
}

/// Callers print the family as it is, to terminals and into JSON.
std::string family_of(const Json& header) {
  std::string name = header["family"].text();
  if (name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos) {
    bad_checkpoint("{} must be a name of a-z, 0-9 and _", header["family"].where());
  }
  return name;
}

HashDescription hash(const Container& container, int32_t /*layer*/) {
  const Json header = header_of(container);
  const LayerShape shape = shape_of(header);
  HashDescription hash{header["vocab_size"].integer(1, INT32_MAX),
                       header["eos_id"].integer(),
                       header["fill_id"].integer(),
                       header["mask_cuts_own_history"].flag(),
                       read_multipliers(container.get("multipliers"), shape),
                       read_head_values(container.get("head_sizes"), shape),
                       read_head_values(container.get("head_offsets"), shape)};
  if (const StoredTensor map = container.find("token_map")) {
    expect_shape(map, {hash.vocab_size});
    hash.token_map = read_token_map(map, hash.vocab_size);
  }
  if (const StoredTensor ids = container.find("skipped_ids")) {
    hash.skipped_ids =
        read_integer_rows(ids, 1, std::min<int64_t>(ids.shape.elements(), kMaxSkippedIds));
  }
  return hash;
}

StoredMatrix from_planes(const Container& container, const std::string& stem, const Json& format,
                         int32_t width) {
  StoredMatrix matrix = table_matrix_of(parts_of(container, stem, format, width), width);
  expect_all_taken(container, stem + '.');
  return matrix;
}

/// Adds the tensors that `planes` would be if they were stored apart, each at its first row's
/// bytes.
void add_planes(const StoredTensor& rows, const Json& planes, const std::string& stem,
                Container& container) {
  int64_t within_row = 0;
  for (const Json& plane : planes.items()) {
    const std::string& type = plane["dtype"].text();
    const DType dtype = safetensors_type_named(type);
    const int64_t bytes = plane["bytes"].integer(1, rows.shape[1] - within_row);
    if (dtype == DType::kNone || 8 * bytes % bits_of(dtype) != 0) {
      bad_checkpoint("{} has {} bytes of {:.40}, which are not whole elements of a known type",
                     plane.where(), bytes, type);
    }
    StoredTensor tensor{.name = stem + '.' + plane["name"].text(),
                        .type = type,
                        .dtype = dtype,
                        .shape = {rows.shape[0], 8 * bytes / bits_of(dtype)},
                        .extent = {rows.extent.data + within_row, rows.extent.file}};
    container.add(tensor.name, Container::source([tensor](const auto&) { return tensor; }));
    within_row += bytes;
  }
}

/// The format follows from the planes' types and sizes, as it does for any other tensors.
StoredMatrix from_whole_rows(Container container, const std::string& stem, const Json& format,
                             int32_t width) {
  const StoredTensor rows = container.get(stem + kConvertedRows);
  if (rows.dtype != DType::kU8 || rows.shape.rank() != 2) {
    bad_checkpoint("{} is {} {}, but must be uint8 rows", rows.where(), rows.type,
                   rows.shape.text());
  }
  add_planes(rows, format["planes"], stem, container);
  StoredMatrix matrix = from_planes(container, stem, format, width);
  matrix.whole_rows = true;
  bool in_order = matrix.rows == rows.shape[0];
  int64_t within_row = 0;
  for (int p = 0; p < kPlanes && plane_bytes(matrix.format, p) > 0; ++p) {
    in_order &= matrix.shards[0][p].data.offset == rows.extent.data.offset + within_row;
    within_row += plane_bytes(matrix.format, p);
  }
  if (!in_order || within_row != rows.shape[1]) {
    bad_checkpoint("{} must fill the {} bytes of a row with its codes, then any scales and biases",
                   format["planes"].where(), rows.shape[1]);
  }
  return matrix;
}

StoredMatrix as_table(const Container& container, const std::string& stem, const Json& format,
                      int32_t width) {
  return format["planes"] ? from_whole_rows(container, stem, format, width)
                          : from_planes(container, stem, format, width);
}

TableDescription table(const Container& container, int32_t layer, const TableShape& /*shape*/) {
  const Json header = header_of(container);
  const int32_t width = size_of(header["row_width"]);
  Overlay own = read_own_overlay(container, "table", width);
  StoredMatrix matrix = as_table(container, "table", header["table"], width);
  return {family_of(header), layer, dtype_of(matrix, layer_dtype(header)), std::move(matrix),
          std::move(own)};
}

void mixer(const Container& container, LayerDescription& d) {
  const Json header = header_of(container);
  d.family = family_of(header);
  d.dtype = layer_dtype(header);
  const LayerShape& shape = d.mixer.shape = shape_of(header);
  d.mixer.epsilon = epsilon_of(header["epsilon"], -1);
  d.mixer.conv_epsilon = epsilon_of(header["conv_epsilon"], -1);
  const auto width = static_cast<int32_t>(shape.embed_width());
  for (const Json& format : header["projection"].items()) {
    const std::string stem = fmt::format("projection.{}", d.mixer.projection.size());
    d.mixer.projection.push_back(matrix_of(parts_of(container, stem, format, width), width));
  }
  const auto optional = [&](const char* name, int64_t rows, int64_t columns) {
    const StoredTensor tensor = container.find(name);
    return tensor ? read_float_rows(tensor, rows, columns) : std::vector<float>{};
  };
  d.mixer.bias = optional("bias", shape.streams + 1, shape.width);
  d.mixer.row_norm = optional("row_norm", shape.heads(), shape.row_width);
  d.mixer.value_norm = optional("value_norm", 1, shape.width);
  d.mixer.stream_offsets = optional("stream_offsets", shape.streams, shape.width);
  d.mixer.key_norm = read_norm(container.get("key_norm"), shape);
  d.mixer.query_norm = read_norm(container.get("query_norm"), shape);
  if (shape.conv_kernel > 0) {
    d.mixer.conv_norm = read_norm(container.get("conv_norm"), shape);
    d.mixer.conv = read_conv(container.get("conv"), shape);
  }
  expect_all_taken(container, "", [](const auto& name) { return name.starts_with("table."); });
}

}  // namespace

bool is_converted_matrix(const Container& container) {
  return recognises(container) && family_of(header_of(container)) == kMatrixFamily;
}

bool read_converted_matrix(const Container& container, const std::string& name,
                           TableDescription& table) {
  if (!recognises(container)) return false;
  const Json header = header_of(container);
  const auto read_if_named = [&](const std::string& stem, const Json& format, int64_t heads) {
    if (name != stem && name != stem + ".weight" && name != stem + kConvertedPlanes[kCodes] &&
        name != stem + kConvertedRows) {
      return false;
    }
    const auto width = static_cast<int32_t>(heads * size_of(header["row_width"]));
    if (stem == "table") table.own_overlay = read_own_overlay(container, stem, width);
    table.matrix = as_table(container, stem, format, width);
    table.dtype = dtype_of(table.matrix, layer_dtype(header));
    return true;
  };
  if (read_if_named("table", header["table"], 1)) return true;
  const auto formats = header["projection"] ? header["projection"].items() : std::vector<Json>{};
  for (size_t i = 0; i < formats.size(); ++i) {
    if (read_if_named(fmt::format("projection.{}", i), formats[i], shape_of(header).heads())) {
      return true;
    }
  }
  return false;
}

const Family kConverted = {
    .recognises = recognises, .layers = layers, .hash = hash, .table = table, .mixer = mixer};

}  // namespace engram
