#include "checkpoint/families/side_tables.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoint/containers/safetensors.hpp"
#include "checkpoint/families/converted.hpp"
#include "checkpoint/families/registry.hpp"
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

/// EXL3 keeps the source's names, whose outer modules may differ from those in the index.
SideTable from_exl3(const Container& model, const std::string& stem) {
  SideTable side{open_side_file(model, kExl3File), stem};
  const std::string tail = stem.substr(std::min(stem.find("layers."), stem.size())) + '.';
  for (const std::string& name : side.container.names("")) {
    const size_t at = ('.' + name).find('.' + tail);
    if (at != std::string::npos) side.stem = name.substr(0, at + tail.size() - 1);
  }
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

std::optional<std::string> lone_table(const Container& container) {
  if (container.graph || container.metadata[kConvertedKey]) return {};
  std::optional<std::string> name = only_matrix(container);
  // A side file lies beside its model's config, but its names are not those of a layer.
  const bool in_a_layer =
      container.kind == "gguf" || name.value_or("").find("layers.") != std::string::npos;
  return name && in_a_layer && find_family(container) != nullptr ? std::nullopt : name;
}

}  // namespace engram
