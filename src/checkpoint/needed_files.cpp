// There is no second list of names here: the families' own readers run on the files that are there,
// and the first file that they miss is the next one to fetch.
#include "checkpoint/needed_files.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/containers/onnx.hpp"
#include "checkpoint/containers/open.hpp"
#include "checkpoint/families/converted.hpp"
#include "checkpoint/families/registry.hpp"
#include "checkpoint/families/side_tables.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/token_map.hpp"

namespace engram {
namespace {

using NameSet = std::set<std::string>;

unsigned parts_named(const std::string& part, const CheckpointSource& source) {
  if (source.tensor && part != "table") {
    bad_value(R"(tensor: found '{:.200}', but only the part "table" can be a named tensor)",
              *source.tensor);
  }
  if (part == "layer") return kAllParts;
  if (part == "table") return kTablePart;
  if (part == "hash") return kHashPart;
  if (part == "dense") return kHashPart | kMixerPart;
  bad_value(R"(part: "{:.40}" is not one of "layer", "table", "hash" and "dense")", part);
}

/// Asks the container for every tensor that a load would, and decodes none.
void rehearse(const Container& container, const CheckpointSource& source, unsigned parts) {
  if (source.tensor) {
    if (!read_onnx_matrix(container, *source.tensor)) read_named_matrix(container, *source.tensor);
    return;
  }
  const Family& family = family_of(container);
  LayerDescription d{.layer = choose_layer(family.layers(container), source.layer)};
  if ((parts & kHashPart) != 0) d.hash = family.hash(container, d.layer);
  // Only the table tells an ONNX layer the width of a row.
  if ((parts & kTablePart) != 0 || (container.graph && (parts & kMixerPart) != 0)) {
    const auto shape_of = family.table_shape;
    const TableShape shape = shape_of != nullptr ? shape_of(container, d.layer) : TableShape{};
    d.table = family.table(container, d.layer, shape).matrix;
  }
  if ((parts & kMixerPart) != 0) family.mixer(container, d);
}

/// The tensor's name without its shard's number, as "table.shard_" and ".weight"; or nothing.
std::optional<std::pair<std::string, std::string>> around_shard_number(const std::string& tensor) {
  const size_t end = tensor.rfind('.');
  if (end == tensor.npos || end == 0) return {};
  const size_t begin = tensor.find_last_not_of("0123456789", end - 1) + 1;
  if (begin == end) return {};
  return std::pair{tensor.substr(0, begin), tensor.substr(end)};
}

/// Each question parses the index anew, so the files of all shards are named at once.
void add_other_shards(const Container& container, const CheckpointSource& source,
                      const std::string& tensor, NameSet& files) {
  const auto shard = around_shard_number(tensor);
  if (!shard || source.tensor.value_or("").starts_with(shard->first)) return;
  for (const std::string& name : container.names(shard->first)) {
    if (around_shard_number(name) == shard) files.insert(container.file_of(name));
  }
}

/// An index or a graph may spell a name as "./name".
std::string normal(const std::string& name) {
  return std::filesystem::path(name).lexically_normal();
}

/// What the readers miss first. No index says which part of a GGUF has a tensor, so that is the
/// next part, as long as they blame the parts that could not be read.
NameSet missed_files(const Container& container, const Folder& folder,
                     const CheckpointSource& source, unsigned parts) {
  try {
    rehearse(container, source, parts);
    return {};
  } catch (const MissingFiles& missing) {
    if (!folder.awaits(normal(missing.names[0]))) throw;
    NameSet files{missing.names[0]};
    add_other_shards(container, source, missing.tensor, files);
    return files;
  } catch (const Error& error) {
    if (container.unread.empty() || !std::string_view(error.what()).ends_with(container.unread)) {
      throw;
    }
    for (const std::string& path : container.weight_files) {
      const std::string name = path.substr(folder.path().size());
      if (folder.awaits(name)) return {name};
    }
    throw;
  }
}

/// What the config and an index tell without any weights.
NameSet known_files(const Container& container, const Folder& folder,
                    const CheckpointSource& source, unsigned parts) {
  const Family& family = family_of(container);
  expect_parts(container, family, parts);
  const int32_t layer = choose_layer(family.layers(container), source.layer);
  NameSet files;
  if (parts == kAllParts && family.prefix != nullptr && container.unread.empty()) {
    for (const std::string& name : container.names(family.prefix(container, layer))) {
      if (!container.file_of(name).empty()) files.insert(container.file_of(name));
    }
  }
  if ((parts & kHashPart) != 0 && family.compressed_size != nullptr && source.token_map.empty()) {
    files.insert(token_map_file(folder));
  }
  return files;
}

/// Without an index all weights must be fetched, which the config may show to be in vain.
void expect_known_model(const Folder& folder) {
  if (!folder.has("config.json") || folder.awaits("config.json")) return;
  Container container;
  container.path = folder.path();
  container.config = Json::parse(*folder.open("config.json"));
  if (container.config["model_type"]) family_of(container);
}

std::string answer(const Names& files, const std::string& name) {
  return JsonObject().set("files", files).set("name", name).dump();
}

std::string next_files(CheckpointSource source, unsigned parts, const Names& listing) {
  const Folder folder(source.path.substr(0, source.path.rfind('/') + 1), listing);
  const std::string name = source.path.substr(folder.path().size());
  OpenedContainer opened;
  try {
    opened = open_in(folder, name);
  } catch (const MissingFiles& missing) {
    const bool weights = missing.names[0].ends_with(".safetensors");
    if (weights && !source.tensor && !name.ends_with(".safetensors")) expect_known_model(folder);
    return answer(missing.names, name);
  }
  Container& container = opened.container;
  container.shapes_only = true;
  if (container.metadata[kConvertedKey]) return answer({}, opened.name);
  if ((parts & kMixerPart) != 0 && !tables_alone(container).empty()) return answer({}, opened.name);
  if (parts == kTablePart && !source.tensor) source.tensor = lone_table(container, source.layer);

  Names files;
  const auto add_awaited = [&](const NameSet& names) {
    for (const std::string& file : names) {
      if (folder.awaits(normal(file))) files.push_back(normal(file));
    }
  };
  if (!source.tensor) {
    const NameSet known = known_files(container, folder, source, parts);
    if (known.contains(kTokenizerFile) && !folder.has(kTokenizerFile)) {
      throw MissingFiles(folder.path(), {kTokenizerFile});  // before the table is fetched
    }
    add_awaited(known);
  }
  if (files.empty()) add_awaited(missed_files(container, folder, source, parts));
  return answer(files, opened.name);
}

}  // namespace

std::string list_checkpoint_files(const CheckpointSource& source, const Download& download) {
  const unsigned parts = parts_named(download.part, source);
  if (download.listing) return next_files(source, parts, *download.listing);
  if (parts != kAllParts) {
    bad_value(R"(listing: this is required for the part "{}", but is NULL)", download.part);
  }
  const Container container = open_container(source.path);
  const NameSet files = known_files(container, Folder(container.folder), source, parts);
  return JsonObject().set("files", Names(files.begin(), files.end())).dump();
}

}  // namespace engram
