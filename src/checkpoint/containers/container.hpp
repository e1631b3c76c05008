// What every container gives the families: settings, and tensors by name.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "checkpoint/containers/folder.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/stored_tensor.hpp"

namespace engram {

class OnnxGraph;

/// Opens a tensor's file when the tensor is asked for, so the files of other layers may be absent.
class Container {
 public:
  /// Where tensors come from. The tensors of a file may share one.
  struct Source {
    std::function<StoredTensor(const std::string& name)> open;
    std::string file;  // relative to the folder; empty if it is open already
  };
  using SharedSource = std::shared_ptr<const Source>;

  static SharedSource source(decltype(Source::open) open, std::string file = "") {
    return std::make_shared<Source>(Source{std::move(open), std::move(file)});
  }

  std::string kind;    // "safetensors", "gguf" or "onnx"
  std::string path;    // as the user gave it
  std::string folder;  // empty, or ends with a slash
  Folder listing{""};  // of that folder, for the files that no index names
  Json config;         // config.json, GGUF's keys, or genai_config.json
  Json metadata;       // of the first safetensors file, unless an index names the files
  std::shared_ptr<OnnxGraph> graph;
  std::set<std::string> weight_files;  // the paths of all with tensors, also those of other layers
  std::string unread;        // why some files gave no tensors, for the message of a missing one
  bool shapes_only = false;  // leave unfilled what would have to be decoded or transposed

  /// Throws for a name that is there already, and past the limit on tensors.
  void add(const std::string& name, SharedSource from);

  bool has(const std::string& name) const { return entries_.contains(name); }
  std::vector<std::string> names(const std::string& prefix) const;
  const std::string& file_of(const std::string& name) const { return entries_.at(name)->file; }

  /// Throws if it is not there. Whoever takes a tensor answers for it: see accounting.hpp.
  StoredTensor get(const std::string& name) const;
  /// Absent if it is not there.
  StoredTensor find(const std::string& name) const {
    return has(name) ? get(name) : StoredTensor{};
  }
  /// For what a reader can do without: also absent if its file is missing or damaged.
  StoredTensor find_readable(const std::string& name) const;
  bool was_taken(const std::string& name) const { return taken_.contains(name); }

 private:
  std::map<std::string, SharedSource> entries_;
  mutable std::set<std::string> taken_;
};

/// A folder, or any one of a checkpoint's files.
Container open_container(const std::string& path);

/// Also true for a symbolic link that leads nowhere, so that opening it names the cause.
bool is_listed(const std::string& path);

/// Sorted. Hidden files do not count: macOS leaves a "._" twin beside every file that it copies.
/// `folder` is empty, or ends with a slash.
std::vector<std::string> files_ending(const std::string& folder, std::string_view suffix);

bool begins_with(const File& file, std::string_view text);

/// Opens a file that a checkpoint needs. Throws ENGRAM_ERROR_CHECKPOINT if it is missing, empty or
/// a Git LFS pointer.
std::shared_ptr<const File> open_part(const std::string& path);

/// Throws unless `name`, which a file gave, stays inside the folder. The name's text is what
/// counts: a download cache consists of symbolic links that lead elsewhere.
void expect_inside_folder(const std::string& name, const std::string& where);

}  // namespace engram
