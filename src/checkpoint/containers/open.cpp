// From the path that a user gave to the files that make the checkpoint. A file that is named is
// read, or is a part of the model that is read.
#include "checkpoint/containers/open.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <exception>
#include <filesystem>

#include "checkpoint/containers/gguf.hpp"
#include "checkpoint/containers/numbered_parts.hpp"
#include "checkpoint/containers/onnx.hpp"
#include "checkpoint/containers/safetensors.hpp"
#include "checkpoint/families/converted.hpp"
#include "checkpoint/overlay_file.hpp"
#include "checkpoint/trellis_marks.hpp"

namespace engram {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kOnnxConfig = "genai_config.json";
constexpr const char* kOnnxTable = "engram.onnx";

template <class List>
std::string listed(const List& names) {
  return fmt::format("{}", fmt::join(names, ", ")).substr(0, 2000);
}

/// Fills a container from the files of one folder.
class Opener {
 public:
  Opener(const Folder& folder, Container& container) : folder_(folder), container_(container) {
    container.listing = folder;
  }

  /// Gives OpenedContainer::name.
  std::string open(const std::string& name) {
    if (is_numbered_part(name) && !is_converted(name)) return open_numbered(name);
    if (name.ends_with(".gguf")) {
      if (!folder_.has(first_gguf_part(name))) expect_named(name);
      open_gguf(name);
      return is_on_disk(name) ? name : first_gguf_part(name);
    }
    if (name.empty()) {
      open_folder();
      return name;
    }
    expect_named(name);
    if (name.ends_with(kOnnxConfig)) {
      onnx_config_ = name;
      if (!open_any_onnx()) bad_checkpoint("{}: there is no .onnx file beside it", container_.path);
    } else if (name.ends_with(kConfig)) {
      config_ = name;
      open_folder();
      if (name != kConfig && container_.kind != "safetensors") {
        bad_checkpoint("{}: the model beside it is {}, which has settings of its own",
                       container_.path, container_.kind);
      }
    } else if (name.ends_with(".onnx")) {
      open_onnx(name);
    } else if (begins_with(*folder_.open(name), "GGUF")) {
      open_gguf(name);  // by content too, since some caches name files by their hash
    } else {
      open_safetensors({name});
    }
    return name;
  }

 private:
  bool is_on_disk(const std::string& name) const {
    return folder_.has(name) && !folder_.awaits(name);
  }

  void expect_named(const std::string& name) const {
    if (!folder_.has(name)) {
      fail(ENGRAM_ERROR_NOT_FOUND, "{}: {}", container_.path, system_message(ENOENT));
    }
    folder_.expect_fetched({name});
  }

  std::string only_one(const Names& names) const {
    if (names.size() == 1) return names[0];
    bad_checkpoint("{}: the folder has {} models; give the path of one of them: {}",
                   container_.path, names.size(), listed(names));
  }

  /// Absent if there is no such file. A matrix alone needs none, and a family names it.
  Json settings(const std::string& name) const {
    return folder_.has(name) ? Json::parse(*folder_.open(name)) : Json{};
  }

  void open_folder() {
    // The first two are in the order in which transformers looks for them.
    for (const char* name : {kWeights, kIndex}) {
      if (folder_.has(name)) return open_safetensors({name});
    }
    if (const Names names = folder_.ending(".safetensors.index.json"); !names.empty()) {
      return open_safetensors(names);
    }
    // A layer that was converted into its source's folder must not take the source's place.
    Names weights;
    Names converted;
    for (const std::string& name : folder_.ending(".safetensors")) {
      if (!has_mark(name, kOverlayKey)) (is_converted(name) ? converted : weights).push_back(name);
    }
    // EXL3's table is read with its own metadata, and `convert` may have written it too.
    const bool has_exl3_table = std::erase(weights, kExl3File) > 0;
    if (!weights.empty()) return open_unindexed(weights);
    if (const Names names = gguf_models(); !names.empty()) return open_gguf(only_one(names));
    if (open_any_onnx()) return;
    if (!converted.empty()) return open_safetensors({only_one(converted)});
    if (has_exl3_table) return open_unindexed({kExl3File});
    open_without_weights();
  }

  void open_without_weights() {
    const std::string cause = "the folder has no .safetensors, .gguf or .onnx file";
    std::set<std::string> folders;
    for (const char* suffix : {".safetensors", ".gguf", ".onnx"}) {
      for (const std::string& name : folder_.subfolders_with(suffix)) folders.insert(name);
    }
    if (!folders.empty()) {
      bad_checkpoint("{}: {}; add one of these folders to the id: {}", container_.path, cause,
                     listed(folders));
    }
    if (!folder_.has(config_)) bad_checkpoint("{}: {}", container_.path, cause);
    // The config alone tells whether the model has an Engram layer at all.
    container_.unread = "; " + cause;
    open_safetensors({});
  }

  // Safetensors

  /// False for a file that is awaited or cannot be read: whoever needs that one names the cause.
  bool has_mark(const std::string& name, const char* key) const {
    if (folder_.awaits(name)) return false;
    try {
      Container probe;
      read_safetensors(folder_.open(name), probe);
      return probe.metadata[key].is_text();
    } catch (const Error&) {
      return false;
    }
  }

  /// An awaited file is too large to fetch for the question, and other weights are of little use
  /// without a config.
  bool is_converted(const std::string& name) const {
    if (folder_.awaits(name)) return !folder_.has(config_) && !is_numbered_part(name);
    return has_mark(name, kConvertedKey);
  }

  void open_safetensors(const Names& names) {
    folder_.expect_fetched({config_});
    folder_.expect_fetched(names);
    IndexedParts parts;
    for (const std::string& name : names) {
      if (name.ends_with(".json")) {
        parts.merge(read_safetensors_index(*folder_.open(name), container_));
      } else {
        read_safetensors(folder_.open(name), container_);
      }
    }
    add_unlisted_tensors(parts, container_);
    if (container_.metadata[kOverlayKey]) {
      bad_checkpoint("{}: this is an overlay, which changes rows of a table, and no checkpoint",
                     container_.path);
    }
    container_.kind = "safetensors";
    // A converted layer describes itself, whatever lies beside it.
    if (!container_.metadata[kConvertedKey]) container_.config = settings(config_);
  }

  void open_unindexed(const Names& names) {
    expect_whole_sets(folder_.path(), names);
    open_safetensors(names);
  }

  /// A part stands for the index that lists it, or else for the parts that are numbered with it.
  std::string open_numbered(const std::string& part) {
    const Names indexes = indexes_with(part);
    if (indexes.empty()) {
      if (!folder_.has(part)) expect_named(part);
      open_unindexed(parts_like(part, folder_.ending(".safetensors")));
      return part;
    }
    open_safetensors({only_one(indexes)});
    return is_on_disk(part) ? part : indexes[0];
  }

  /// The usual index alone if it lists the part. One that cannot be read matters if none does.
  Names indexes_with(const std::string& part) const {
    std::exception_ptr unread;
    const auto lists_it = [&](const std::string& index) {
      folder_.expect_fetched({index});
      Container probe;
      try {
        read_safetensors_index(*folder_.open(index), probe);
      } catch (const Error&) {
        if (!unread) unread = std::current_exception();
      }
      return probe.weight_files.contains(part);
    };
    if (folder_.has(kIndex) && lists_it(kIndex)) return {kIndex};
    Names names = folder_.ending(".json");
    std::erase_if(names, [&](const std::string& name) {
      return name == kIndex || name.find(".safetensors.index.") == name.npos || !lists_it(name);
    });
    if (names.empty() && unread) std::rethrow_exception(unread);
    return names;
  }

  // GGUF

  Names gguf_models() const {
    std::set<std::string> names;
    for (const std::string& name : folder_.ending(".gguf")) {
      if (name.find("mmproj") == std::string::npos) names.insert(first_gguf_part(name));
    }
    return {names.begin(), names.end()};
  }

  void open_gguf(const std::string& name) {
    folder_.expect_fetched({first_gguf_part(name)});
    engram::open_gguf(name, container_);
  }

  // ONNX

  /// The graphs that have the layer's gate: the config's decoder, or else any. One that cannot be
  /// read matters only if there is no such graph.
  Names onnx_decoders() const {
    std::exception_ptr unread;
    const auto with_gate = [&](Names names) {
      folder_.expect_fetched(names);
      std::erase_if(names, [&](const std::string& name) {
        try {
          Container probe;
          read_onnx(folder_.open(name), probe);
          return !probe.graph->has_gate();
        } catch (const Error&) {
          if (!unread) unread = std::current_exception();
          return true;
        }
      });
      return names;
    };
    Names names = with_gate(stated_decoder());
    if (names.empty() && !unread) names = with_gate(folder_.ending(".onnx"));
    if (names.empty() && unread) std::rethrow_exception(unread);
    return names;
  }

  /// The one graph of the folder that the config names, or none.
  Names stated_decoder() const {
    const std::string stated = settings(onnx_config_)["model"]["decoder"]["filename"].text_or("");
    Names names = folder_.ending(".onnx");
    std::erase_if(names, [&](const std::string& name) { return name != stated; });
    return names;
  }

  bool open_any_onnx() {
    const Names all = folder_.ending(".onnx");
    if (all.empty()) return false;
    Names names = onnx_decoders();
    if (names.empty()) names = folder_.has(kOnnxTable) ? Names{kOnnxTable} : stated_decoder();
    open_onnx(only_one(names.empty() ? all : names));
    return true;
  }

  /// The export may put the hash and the table in engram.onnx, and the rest in the decoder's file.
  void open_onnx(const std::string& name) {
    container_.kind = "onnx";
    container_.config = settings(onnx_config_);
    read_onnx(folder_.open(name), container_);
    const OnnxGraph& graph = *container_.graph;
    if (graph.has_gate() && !graph.has_table()) {
      read_onnx(folder_.open(kOnnxTable), container_);
    } else if (graph.has_table() && !graph.has_gate()) {
      const Names decoders = onnx_decoders();
      if (!decoders.empty()) read_onnx(folder_.open(only_one(decoders)), container_);
    }
  }

  const Folder& folder_;
  Container& container_;
  std::string config_ = kConfig;
  std::string onnx_config_ = kOnnxConfig;
};

/// With a slash if it is a folder.
std::string existing_path(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error || path.empty()) {
    const bool missing = status.type() == fs::file_type::not_found;
    fail(missing ? ENGRAM_ERROR_NOT_FOUND : ENGRAM_ERROR_CHECKPOINT, "{}: {}", path,
         error.message());
  }
  return fs::is_directory(status) && !path.ends_with('/') ? path + '/' : path;
}

}  // namespace

OpenedContainer open_in(const Folder& folder, const std::string& name) {
  OpenedContainer opened;
  opened.container.path = folder.path() + name;
  opened.container.folder = folder.path();
  opened.name = Opener(folder, opened.container).open(name);
  return opened;
}

Container open_container(const std::string& path) {
  const std::string full = existing_path(path);
  Container container;
  container.path = path;
  container.folder = full.substr(0, full.rfind('/') + 1);
  const Folder folder(container.folder);
  Opener(folder, container).open(full.substr(container.folder.size()));
  return container;
}

}  // namespace engram
