// What every container gives the families: settings, and tensors by name.
#pragma once

#include <functional>
#include <map>

#include "checkpoint/json.hpp"
#include "checkpoint/stored_tensor.hpp"

namespace engram {

/// Opens a tensor's file when the tensor is asked for, so the files of other layers may be absent.
class Container {
 public:
  struct Entry {
    std::string file;  // relative to the folder; empty if it was open already
    std::function<StoredTensor()> open;
  };

  std::string kind;    // "safetensors", "gguf" or "onnx"
  std::string path;    // as the user gave it
  std::string folder;  // empty, or ends with a slash
  Json config;         // config.json, GGUF's keys, or the attributes of ONNX nodes
  Json metadata;       // of the first safetensors file, unless an index names the files

  /// Throws for a name that is there already, and past the limit on tensors.
  void add(const std::string& name, Entry entry);
  void add(const StoredTensor& tensor);

  bool has(const std::string& name) const { return entries_.contains(name); }
  std::vector<std::string> names(const std::string& prefix) const;
  const std::string& file_of(const std::string& name) const { return entries_.at(name).file; }

  /// Throws if it is not there.
  StoredTensor get(const std::string& name) const;
  /// Absent if it is not there.
  StoredTensor find(const std::string& name) const {
    return has(name) ? get(name) : StoredTensor{};
  }

 private:
  std::map<std::string, Entry> entries_;
};

/// A folder, or any one of a checkpoint's files.
Container open_container(const std::string& path);

/// Opens a file that a checkpoint needs. Throws ENGRAM_ERROR_CHECKPOINT if it is missing, empty or
/// a Git LFS pointer.
std::shared_ptr<const File> open_part(const std::string& path);

/// Throws unless `name`, which a file gave, stays inside the folder. The name's text is what
/// counts: a download cache consists of symbolic links that lead elsewhere.
void expect_inside_folder(const std::string& name, const std::string& where);

}  // namespace engram
