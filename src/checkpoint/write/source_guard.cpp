#include "checkpoint/write/source_guard.hpp"

#include <algorithm>
#include <filesystem>

#include "base/error.hpp"
#include "base/paths.hpp"
#include "checkpoint/families/side_tables.hpp"

namespace engram {
namespace {

/// Besides ".safetensors", what a checkpoint's files are found by.
constexpr const char* kOtherSuffixes[] = {".gguf", ".onnx", ".json"};

bool is_beside(const std::string& source, const std::string& path) {
  std::error_code ignored;
  const bool is_folder = std::filesystem::is_directory(source, ignored);
  return is_same_file(is_folder ? source : parent_of(source), parent_of(path));
}

/// The weights of all layers count, also those that an index names and that were never downloaded.
/// So does every JSON file in the folder: the config, the index, the tokenizer and their like.
void expect_no_file_of(const std::string& source, const std::string& path) {
  if (!is_listed(path) && !is_beside(source, path)) return;
  const Container container = open_container(source);
  std::set<std::string> files = container.weight_files;
  files.insert(source);
  for (const std::string& name : side_table_files(container)) files.insert(container.folder + name);
  for (const std::string& name : files_ending(container.folder, ".json")) {
    files.insert(container.folder + name);
  }
  for (const std::string& file : files) {
    if (is_same_file(file, path) || (file_name_of(file) == file_name_of(path) &&
                                     is_same_file(parent_of(file), parent_of(path)))) {
      bad_value("{}: this is a file of the source ({}), but the output must be another", path,
                file);
    }
  }
}

/// This library and transformers both take model.safetensors before any other weights in a folder.
bool hides_a_model(const std::string& source, const std::string& target) {
  if (file_name_of(target) != "model.safetensors" || is_listed(target)) return false;
  const std::string folder = parent_of(target);
  return is_same_file(source, folder) || is_listed(target + ".index.json") ||
         (is_beside(source, target) && is_listed(folder + "config.json"));
}

}  // namespace

void expect_apart_from_source(const std::string& source, const std::string& output) {
  expect_no_file_of(source, output);
  const std::string written = follow_links(output);
  const auto ends_in = [&](const char* suffix) { return written.ends_with(suffix); };
  if (is_beside(source, written) &&
      (ends_in(".safetensors") || std::ranges::any_of(kOtherSuffixes, ends_in))) {
    bad_value("{}: beside the checkpoint, a file named {} would be taken for a part of it", output,
              file_name_of(written));
  }
}

void expect_fit_target(const std::string& source, const std::string& target) {
  for (const char* suffix : kOtherSuffixes) {
    if (target.ends_with(suffix)) {
      bad_value("{}: the target is a safetensors file, so its name must not end in {}", target,
                suffix);
    }
  }
  expect_no_file_of(source, target);
  if (hides_a_model(source, target)) {
    bad_value(
        "{}: under this name the target would hide the model that is in its folder; choose "
        "another name or folder",
        target);
  }
}

}  // namespace engram
