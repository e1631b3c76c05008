#include "checkpoint/families/converted.hpp"

#include "base/error.hpp"
#include "checkpoint/families/family.hpp"
#include "checkpoint/matrix.hpp"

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
  return {header_of(container)["layer"].integer(0, INT32_MAX)};
}

MatrixParts parts_of(const Container& container, const std::string& stem, const Json& format,
                     int64_t width) {
  MatrixParts parts{container.get(stem + kConvertedPlanes[kCodes]),
                    container.find(stem + kConvertedPlanes[kScales]),
                    container.find(stem + kConvertedPlanes[kBiases]),
                    read_floats(container.get(stem + ".scale"), 1)[0],
                    format["rows_per_scale"].integer(1, INT64_MAX / 2),
                    format["group"].integer(0, INT32_MAX)};
  if (format["gguf_type"]) view_as_blocks(parts.codes, format["gguf_type"].text(), width);
  // Here, bytes without biases are always FP4, whatever the type of their scales.
  StoredTensor& codes = parts.codes;
  if (codes.dtype == DType::kU8 && !parts.biases && codes.shape.rank() == 2) {
    codes.dtype = DType::kE2M1;
    codes.shape[1] *= 2;
  }
  return parts;
}

HashDescription hash_of(const Container& container, const Json& header, const LayerShape& shape) {
  HashDescription hash{header["vocab_size"].integer(1, INT32_MAX),
                       header["eos_id"].integer(),
                       header["fill_id"].integer(),
                       header["mask_cuts_own_history"].flag(),
                       read_integers(container.get("multipliers"), shape.order),
                       read_integers(container.get("head_sizes"), shape.heads()),
                       read_integers(container.get("head_offsets"), shape.heads())};
  if (const StoredTensor map = container.find("token_map")) {
    hash.token_map = read_token_map(map, hash.vocab_size);
  }
  return hash;
}

/// Callers print the family as it is, to terminals and into JSON.
std::string family_of(const Json& header) {
  std::string name = header["family"].text();
  if (name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos) {
    bad_checkpoint("{} must be a name of a-z, 0-9 and _", header["family"].where());
  }
  return name;
}

LayerDescription describe(const Container& container, int32_t layer) {
  const Json header = header_of(container);
  LayerDescription d{.family = family_of(header), .layer = layer, .dtype = DType::kNone};
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBf16}) {
    if (header["dtype"].text() == name_of(dtype)) d.dtype = dtype;
  }
  if (d.dtype == DType::kNone) {
    bad_checkpoint("{} must be float32, bfloat16 or float16", header["dtype"].where());
  }
  d.mixer.shape = {size_of(header["streams"]),
                   size_of(header["width"]),
                   size_of(header["order"]),
                   size_of(header["heads_per_order"]),
                   size_of(header["row_width"]),
                   static_cast<int32_t>(header["conv_kernel"].integer(0, INT32_MAX)),
                   size_of(header["dilation"])};
  const LayerShape& shape = d.mixer.shape;
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  d.hash = hash_of(container, header, shape);
  d.mixer.epsilon = epsilon_of(header["epsilon"], -1);
  d.mixer.conv_epsilon = epsilon_of(header["conv_epsilon"], -1);
  d.table = table_matrix_of(parts_of(container, "table", header["table"], shape.row_width),
                            shape.row_width);
  const auto width = static_cast<int32_t>(shape.embed_width());
  for (const Json& format : header["projection"].items()) {
    const std::string stem = fmt::format("projection.{}", d.mixer.projection.size());
    d.mixer.projection.push_back(matrix_of(parts_of(container, stem, format, width), width));
  }
  if (container.has("bias"))
    d.mixer.bias = read_floats(container.get("bias"), shape.projected_width());
  d.mixer.key_norm = read_floats(container.get("key_norm"), shape.channels());
  d.mixer.query_norm = read_floats(container.get("query_norm"), shape.channels());
  if (shape.conv_kernel > 0) {
    d.mixer.conv_norm = read_floats(container.get("conv_norm"), shape.channels());
    d.mixer.conv = read_conv(container.get("conv"), shape);
  }
  return d;
}

}  // namespace

const Family kConverted = {recognises, layers, nullptr, describe};

}  // namespace engram
