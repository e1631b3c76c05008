#include "checkpoint/checkpoint.hpp"

#include "base/error.hpp"
#include "checkpoint/families/registry.hpp"
#include "checkpoint/token_map.hpp"

namespace engram {
namespace {

LayerDescription describe(const Family& family, const Container& container, int32_t layer) {
  LayerDescription description = family.describe(container, layer);
  try {
    validate(description, ENGRAM_ERROR_CHECKPOINT);
  } catch (const Error& error) {
    bad_checkpoint("{}: {}", container.path, error.what());
  }
  return description;
}

/// Backends hold an FP8 projection as it is, and any other in the layer's type.
int64_t weight_bytes(const LayerDescription& d) {
  int64_t bytes =
      bytes_of(DType::kF32, std::ssize(d.mixer.bias) + std::ssize(d.mixer.conv) +
                                (d.mixer.conv.empty() ? 2 : 3) * d.mixer.shape.channels());
  for (const StoredMatrix& part : d.mixer.projection) {
    const bool as_stored = part.format.encoding == Encoding::kFp8Blocks;
    bytes += bytes_of(as_stored ? DType::kE4M3 : d.dtype, part.rows * part.format.width);
  }
  return bytes;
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
      .set("vocab_size", d.hash.vocab_size)
      .set("multipliers", d.hash.multipliers)
      .set("head_sizes", d.hash.sizes)
      .set("table_format", name_of(d.table.format))
      .set("table_rows", d.table.rows)
      .set("table_shards", static_cast<int64_t>(d.table.shards.size()))
      .set("table_bytes", d.table.bytes())
      .set("projection_format", name_of(d.mixer.projection[0].format))
      .set("weight_bytes", weight_bytes(d))
      .set("memory_bytes", weight_bytes(d) + d.table.bytes());
  return summary;
}

}  // namespace

LayerDescription read_checkpoint(const CheckpointSource& source) {
  const Container container = open_container(source.path);
  const Family& family = family_of(container);
  LayerDescription description =
      describe(family, container, choose_layer(family.layers(container), source.layer));
  if (family.compressed_size != nullptr) {
    add_token_map(description.hash, family.compressed_size(container), source.token_map,
                  container.folder);
  } else if (!source.token_map.empty()) {
    bad_value("token_map: one was given, but {} takes none", source.path);
  }
  return description;
}

std::string inspect_checkpoint(const CheckpointSource& source) {
  Container container = open_container(source.path);
  container.shapes_only = true;
  const Family& family = family_of(container);
  std::vector<int64_t> layers = family.layers(container);
  if (source.layer) layers = {choose_layer(layers, source.layer)};
  JsonObject result;
  result.set("container", container.kind);
  for (const int64_t layer : layers) {
    const LayerDescription description = describe(family, container, static_cast<int32_t>(layer));
    result.set("family", description.family).append("layers", summary_of(description));
  }
  return result.dump(2);
}

}  // namespace engram
