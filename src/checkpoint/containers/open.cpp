// From the path that a user gave to the files that make the checkpoint.
#include <algorithm>
#include <filesystem>

#include "checkpoint/containers/safetensors.hpp"
#include "core/error.hpp"

namespace engram {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndexSuffix = ".safetensors.index.json";

/// Also true for a symbolic link that leads nowhere, so that opening it names the cause.
bool is_listed(const std::string& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// Sorted. Hidden files do not count: macOS leaves a "._" twin beside every file that it copies.
std::vector<std::string> files_ending(const std::string& folder, std::string_view suffix) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(folder + ".", error), end; at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    if (name.ends_with(suffix) && !name.starts_with('.')) names.push_back(name);
  }
  if (error) bad_checkpoint("{}: {}", folder, error.message());
  std::sort(names.begin(), names.end());
  return names;
}

void open_files(const std::vector<std::string>& names, Container& container) {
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
  if (!container.metadata["flash_engram"]) {
    container.config = Json::parse(*open_part(container.folder + "config.json"));
  }
}

void open_folder(Container& container) {
  // The first two are in the order in which transformers looks for them.
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_listed(container.folder + name)) return open_files({name}, container);
  }
  for (const std::string_view suffix : {kIndexSuffix, std::string_view(".safetensors")}) {
    const auto names = files_ending(container.folder, suffix);
    if (!names.empty()) return open_files(names, container);
  }
  bad_checkpoint("{}: the folder has no .safetensors file", container.path);
}

}  // namespace

Container open_container(const std::string& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error) {
    fail(status.type() == fs::file_type::not_found ? ENGRAM_ERROR_NOT_FOUND
                                                   : ENGRAM_ERROR_CHECKPOINT,
         "{}: {}", path, error.message());
  }
  Container container;
  container.path = path;
  const std::string full = fs::is_directory(status) && !path.ends_with('/') ? path + '/' : path;
  container.folder = full.substr(0, full.rfind('/') + 1);
  const std::string name = full.substr(container.folder.size());
  const bool is_part = name.ends_with(".safetensors") && name.find("-of-") != std::string::npos;
  if (name.empty() || name == "config.json" || is_part) {
    open_folder(container);
  } else {
    open_files({name}, container);
  }
  return container;
}

}  // namespace engram
