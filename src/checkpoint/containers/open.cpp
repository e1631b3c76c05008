// From the path that a user gave to the files that make the checkpoint.
#include <algorithm>
#include <exception>
#include <filesystem>

#include "base/error.hpp"
#include "checkpoint/containers/gguf.hpp"
#include "checkpoint/containers/onnx.hpp"
#include "checkpoint/containers/safetensors.hpp"
#include "checkpoint/families/converted.hpp"

namespace engram {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr const char* kOnnxTableFile = "engram.onnx";

const std::string& only_one(const Names& names, const Container& container) {
  if (names.size() == 1) return names[0];
  std::string list;
  for (const std::string& name : names) list += (list.empty() ? "" : ", ") + name;
  bad_checkpoint("{}: the folder has {} models; give the path of one of them: {:.2000}",
                 container.path, names.size(), list);
}

void open_safetensors(const Names& names, Container& container) {
  container.kind = "safetensors";
  for (const std::string& name : names) {
    const auto file = open_part(container.folder + name);
    if (name.ends_with(".json")) {
      read_safetensors_index(*file, container);
    } else {
      read_safetensors(file, container);
    }
  }
  // A converted layer describes itself, whatever lies beside it.
  if (!container.metadata[kConvertedKey]) {
    container.config = Json::parse(*open_part(container.folder + "config.json"));
  }
}

/// False for a file that cannot be read: whoever needs that one names the cause.
bool is_converted(const std::string& path) {
  try {
    Container probe;
    read_safetensors(open_part(path), probe);
    return probe.metadata[kConvertedKey].is_text();
  } catch (const Error&) {
    return false;
  }
}

/// The files in the folder whose graph has the layer's gate. One that cannot be read matters only
/// if there is no such file.
Names onnx_decoders(const Container& container) {
  Names names;
  std::exception_ptr unread;
  for (const std::string& name : files_ending(container.folder, ".onnx")) {
    try {
      Container probe;
      read_onnx(open_part(container.folder + name), probe);
      if (probe.graph->has_gate()) names.push_back(name);
    } catch (const Error&) {
      if (!unread) unread = std::current_exception();
    }
  }
  if (names.empty() && unread) std::rethrow_exception(unread);
  return names;
}

/// The export may put the hash and the table in engram.onnx, and the rest in the decoder's file.
void open_onnx(const std::string& name, Container& container) {
  container.kind = "onnx";
  read_onnx(open_part(container.folder + name), container);
  const OnnxGraph& graph = *container.graph;
  if (graph.has_gate() && !graph.has_table()) {
    read_onnx(open_part(container.folder + kOnnxTableFile), container);
  } else if (graph.has_table() && !graph.has_gate()) {
    const Names decoders = onnx_decoders(container);
    if (decoders.empty()) {
      bad_checkpoint(
          "{}{}: this has only the layer's table, and no .onnx file beside it has the "
          "EngramGate node",
          container.folder, name);
    }
    read_onnx(open_part(container.folder + only_one(decoders, container)), container);
  }
  const std::string config = container.folder + "genai_config.json";
  if (is_listed(config)) container.config = Json::parse(*open_part(config));
}

Names gguf_models(const std::string& folder) {
  Names names;
  for (const std::string& name : files_ending(folder, ".gguf")) {
    if (name.find("mmproj") == std::string::npos) names.push_back(first_gguf_part(name));
  }
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

void open_folder(Container& container) {
  const std::string& folder = container.folder;
  // The first two are in the order in which transformers looks for them.
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_listed(folder + name)) return open_safetensors({name}, container);
  }
  if (const Names names = files_ending(folder, ".safetensors.index.json"); !names.empty()) {
    return open_safetensors(names, container);
  }
  // A layer that was converted into its source's folder must not take the source's place.
  Names weights;
  Names converted;
  for (const std::string& name : files_ending(folder, ".safetensors")) {
    (is_converted(folder + name) ? converted : weights).push_back(name);
  }
  if (!weights.empty()) return open_safetensors(weights, container);
  if (const Names names = gguf_models(folder); !names.empty()) {
    return open_gguf(only_one(names, container), container);
  }
  if (const Names names = files_ending(folder, ".onnx"); !names.empty()) {
    const Names decoders = onnx_decoders(container);
    if (!decoders.empty()) return open_onnx(only_one(decoders, container), container);
    return open_onnx(is_listed(folder + kOnnxTableFile) ? kOnnxTableFile : names[0], container);
  }
  if (!converted.empty()) return open_safetensors({only_one(converted, container)}, container);
  container.unread = "; the folder has no .safetensors, .gguf or .onnx file";
  // The config alone tells whether the model has an Engram layer at all.
  if (is_listed(folder + "config.json")) return open_safetensors({}, container);
  bad_checkpoint("{}: {}", container.path, container.unread.substr(2));
}

}  // namespace

bool is_listed(const std::string& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Names files_ending(const std::string& folder, std::string_view suffix) {
  Names names;
  std::error_code error;
  for (fs::directory_iterator at(folder + ".", error), end; at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    if (name.ends_with(suffix) && !name.starts_with('.')) names.push_back(name);
  }
  if (error) bad_checkpoint("{}: {}", folder, error.message());
  std::sort(names.begin(), names.end());
  return names;
}

Container open_container(const std::string& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error || path.empty()) {
    const bool missing = status.type() == fs::file_type::not_found;
    fail(missing ? ENGRAM_ERROR_NOT_FOUND : ENGRAM_ERROR_CHECKPOINT, "{}: {}", path,
         error.message());
  }
  Container container;
  container.path = path;
  const std::string full = fs::is_directory(status) && !path.ends_with('/') ? path + '/' : path;
  container.folder = full.substr(0, full.rfind('/') + 1);
  const std::string name = full.substr(container.folder.size());
  const bool is_part = name.ends_with(".safetensors") && name.find("-of-0") != std::string::npos &&
                       !is_converted(path);
  if (name.empty() || name.ends_with("config.json") || is_part) {
    open_folder(container);
  } else if (name.ends_with(".onnx")) {
    open_onnx(name, container);
  } else if (name.ends_with(".gguf") || begins_with(*open_part(path), "GGUF")) {
    open_gguf(name, container);  // by content too, since some caches name files by their hash
  } else {
    open_safetensors({name}, container);
  }
  return container;
}

}  // namespace engram
