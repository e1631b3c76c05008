#include "checkpoint/families/side_tables.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

#include "base/paths.hpp"
#include "checkpoint/containers/safetensors.hpp"
#include "checkpoint/families/converted.hpp"
#include "checkpoint/families/registry.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/trellis_marks.hpp"

namespace engram {
namespace {

constexpr const char* kMlxServeFile = "ngram_table.bin";  // safetensors, despite its name
constexpr const char* kMtplxFile = "ngram-table.safetensors";

/// What a side file's metadata may give as its format. Others have scales or codes of their own.
constexpr std::array kFormats = {"", "pt", "mlx", "mlx-serve-ngram", kExl3Format};

struct SideTable {
  Container container;
  std::string stem;
};

Container empty_like(const Container& model, const std::string& path) {
  Container side;
  side.kind = model.kind;
  side.path = path;
  side.folder = model.folder;
  side.config = model.config;
  side.shapes_only = model.shapes_only;
  return side;
}

Container open_side_file(const Container& model, const std::string& name) {
  Container side = empty_like(model, model.folder + name);
  read_safetensors(open_for_tensor(model.folder, name, ""), side);
  const Json format = side.metadata["format"];
  if (std::ranges::find(kFormats, format.text_or("")) == kFormats.end()) {
    bad_checkpoint("{} is '{:.40}', which is not supported", format.where(), format.text());
  }
  return side;
}

const std::string& file_named_by(const Json& entry) {
  expect_inside_folder(entry.text(), entry.where());
  return entry.text();
}

Json omlx_tables(const Container& model) {
  return model.config["omlx_deepseek_v41"]["engram_tables"];
}

Json mlx_serve_file(const Container& model) {
  return model.config["ngram_table"].or_else(text_config(model)["ngram_table"])["file"];
}

/// oMLX's config names each plane's tensor and its file. The biases are with the scales.
SideTable from_omlx(const Container& model, const Json& entry) {
  SideTable side{empty_like(model, entry.where())};
  for (const auto& [leaf, key, file] : {std::array{"weight", "weight_key", "weight_file"},
                                        {"scale", "scale_key", "scale_file"},
                                        {"biases", "bias_key", "scale_file"}}) {
    if (!entry[key]) continue;
    StoredTensor tensor = open_side_file(model, file_named_by(entry[file])).get(entry[key].text());
    side.container.add(leaf, Container::source([tensor](const auto&) { return tensor; }));
  }
  return side;
}

/// A side file may keep its source's names, whose outer modules differ from those in the index.
std::string prefix_in(const Container& side, const std::string& prefix) {
  const std::string tail = prefix.substr(std::min(prefix.find("layers."), prefix.size()));
  for (const std::string& name : side.names("")) {
    const size_t at = ('.' + name).find('.' + tail);
    if (at != std::string::npos) return name.substr(0, at + tail.size());
  }
  return prefix;
}

SideTable from_exl3(const Container& model, const std::string& stem) {
  SideTable side{open_side_file(model, kExl3File)};
  side.stem = prefix_in(side.container, stem + '.');
  side.stem.pop_back();
  return side;
}

std::optional<SideTable> find_side_table(const Container& model, const std::string& stem,
                                         bool only_layer) {
  if (model.kind != "safetensors") return {};
  if (const Json entry = omlx_tables(model)[stem]) return from_omlx(model, entry);
  if (const Json named = mlx_serve_file(model); named && only_layer) {
    return SideTable{open_side_file(model, file_named_by(named))};
  }
  if (only_layer && (model.listing.has(kMtplxFile) || text_config(model)["ngram_sidecar"])) {
    return SideTable{open_side_file(model, kMtplxFile), "ngram"};
  }
  if (only_layer && model.listing.has(kMlxServeFile)) {
    return SideTable{open_side_file(model, kMlxServeFile)};
  }
  if (model.listing.has(kExl3File)) return from_exl3(model, stem);
  return {};
}

bool looks_like_a_table(std::string name) {
  for (const char* suffix : {".json", ".md", ".py", ".txt"}) {
    if (name.ends_with(suffix)) return false;
  }
  for (char& c : name) c = std::isalpha(uint8_t(c)) != 0 ? char(std::tolower(uint8_t(c))) : ' ';
  return name.find("gram") != name.npos || (' ' + name + ' ').find(" ple ") != name.npos;
}

[[noreturn]] void refuse_missing_table(const Container& container, const std::string& stem) {
  Names names = container.listing.entries();
  std::erase_if(names, [&](const std::string& name) {
    return !looks_like_a_table(name) || container.weight_files.contains(container.folder + name);
  });
  const std::string found =
      names.empty() ? ""
                    : fmt::format("; in the folder, these look like a table: {:.1000}. {}",
                                  fmt::format("{}", fmt::join(names, ", ")), kJoinAdvice);
  bad_checkpoint("{}: the tensor {}.weight is missing{}{}", container.path, stem, found,
                 container.unread);
}

}  // namespace

StoredMatrix read_layer_table(const Container& container, const std::string& stem,
                              const TableShape& shape, bool only_layer) {
  if (has_table_matrix(container, stem)) {
    return read_table_matrix(container, stem, shape.least_rows, shape.width);
  }
  const std::optional<SideTable> side = find_side_table(container, stem, only_layer);
  // A scale without its codes says only that the table is missing. It must not be left out of one
  // that is found.
  expect_all_taken(container, stem + '.', [&](const std::string& name) {
    return !side && name.find("scale", stem.size()) != std::string::npos;
  });
  if (!side) refuse_missing_table(container, stem);
  return read_table_matrix(side->container, side->stem, shape.least_rows, shape.width);
}

std::optional<HashTensors> exl3_hash_tensors(const Container& container, const std::string& stem) {
  const auto beside = [](const Container& file,
                         const std::string& prefix) -> std::optional<HashTensors> {
    if (!file.has(prefix + kExl3Offsets)) return {};
    return HashTensors{file.get(prefix + kExl3Multipliers), file.get(prefix + kExl3Sizes),
                       file.get(prefix + kExl3Offsets)};
  };
  if (has_table_matrix(container, stem)) return beside(container, stem + '.');
  if (container.kind != "safetensors" || !container.listing.has(kExl3File)) return {};
  const SideTable side = from_exl3(container, stem);
  return beside(side.container, side.stem + '.');
}

HashDescription exl3_hash_constants(const Container& container, int32_t layer) {
  const auto all_of = [](const StoredTensor& tensor) {
    return read_integers(tensor, std::min(tensor.shape.elements(), limits::kValues));
  };
  for (const std::string& name : only_matrices(container)) {
    if (layer_in(name) != layer) continue;
    if (const auto stored = exl3_hash_tensors(container, name.substr(0, name.rfind('.')))) {
      return {.multipliers = all_of(stored->multipliers), .sizes = all_of(stored->sizes)};
    }
  }
  return {};
}

Names side_table_files(const Container& container) {
  if (container.kind != "safetensors") return {};
  Names names = {kExl3File, kMlxServeFile, kMtplxFile};
  std::erase_if(names, [&](const std::string& name) { return !container.listing.has(name); });
  const auto add = [&](const Json& name) {
    if (name.is_text()) names.push_back(name.text());
  };
  add(mlx_serve_file(container));
  if (const Json tables = omlx_tables(container)) {
    tables.for_each([&](const std::string&, const Json& entry) {
      add(entry["weight_file"]);
      add(entry["scale_file"]);
    });
  }
  return names;
}

HashTensors hash_tensors_beside(const Container& model, const std::string& prefix,
                                const std::array<const char*, 3>& leaves) {
  HashTensors found;
  for (const std::string& name : model.listing.ending(".safetensors")) {
    if (model.weight_files.contains(model.folder + name) || name == kMtplxFile) continue;
    if (looks_like_a_table(name)) model.listing.expect_fetched({name});
    Container side = empty_like(model, model.folder + name);
    try {
      read_safetensors(open_part(side.path), side);
    } catch (const Error&) {
      continue;
    }
    const std::string own = prefix_in(side, prefix);
    if (!side.has(own + leaves[0]) || !side.names(own + "key_proj.").empty()) continue;
    if (found.multipliers) {
      bad_checkpoint("{}: it has no hash constants, and nothing tells whether they are {} or {}",
                     model.path, found.multipliers.where(), side.get(own + leaves[0]).where());
    }
    found = {side.get(own + leaves[0]), side.find(own + leaves[1]), side.find(own + leaves[2])};
  }
  return found;
}

Names tables_alone(const Container& container) {
  if (container.graph || container.weight_files.size() != 1) return {};
  if (container.metadata[kConvertedKey]) {
    return is_converted_matrix(container) ? Names{"table"} : Names{};
  }
  const std::string file = file_name_of(*container.weight_files.begin());
  if (file != kExl3File && file != file_name_of(container.path)) return {};
  return only_matrices(container);
}

TablesAlone::TablesAlone(const Container& container)
    : Error(
          ENGRAM_ERROR_CHECKPOINT,
          fmt::format("{}: the file has a matrix alone, and no layer; give its model's folder. {}",
                      container.path, kJoinAdvice)) {}

std::optional<int32_t> layer_in(const std::string& name) {
  constexpr std::string_view kWord = "layers.";
  const size_t at = name.find(kWord);
  if (at == name.npos) return {};
  int32_t layer = -1;
  std::from_chars(name.data() + at + kWord.size(), name.data() + name.size(), layer);
  return layer < 0 ? std::nullopt : std::optional(layer);
}

std::optional<std::string> lone_table(const Container& container, std::optional<int32_t> layer) {
  if (container.graph) return {};
  if (container.metadata[kConvertedKey]) {
    if (!is_converted_matrix(container)) return {};
    if (layer) bad_value("layer: found {}, but {} has a matrix alone", *layer, container.path);
    return "table";
  }
  const Names names = only_matrices(container);
  if (names.empty()) return {};
  // A side file lies beside its model's config, but its names are not those of a layer.
  const bool in_a_layer = container.kind == "gguf" || layer_in(names[0]);
  if (in_a_layer && find_family(container) != nullptr) return {};
  if (names.size() == 1 && !layer_in(names[0])) return names[0];
  std::vector<int64_t> layers;
  for (const std::string& name : names) layers.push_back(layer_in(name).value_or(-1));
  const int32_t chosen = choose_layer(layers, layer);
  if (std::ranges::count(layers, chosen) > 1) return {};
  return names[std::ranges::find(layers, chosen) - layers.begin()];
}

}  // namespace engram
