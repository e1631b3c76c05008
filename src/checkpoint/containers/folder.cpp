#include "checkpoint/containers/folder.hpp"

#include <algorithm>
#include <filesystem>

#include "checkpoint/containers/container.hpp"

namespace engram {
namespace {

namespace fs = std::filesystem;

bool is_visible(const std::string& name, std::string_view suffix) {
  return name.ends_with(suffix) && !name.starts_with('.');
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
    if (is_visible(name, suffix)) names.push_back(name);
  }
  if (error) bad_checkpoint("{}: {}", folder, error.message());
  std::ranges::sort(names);
  return names;
}

MissingFiles::MissingFiles(const std::string& folder, Names missing, std::string wanted)
    : Error(ENGRAM_ERROR_CHECKPOINT,
            fmt::format("{}{}: this file of the checkpoint is missing", folder, missing.at(0))),
      names(std::move(missing)),
      tensor(std::move(wanted)) {}

Folder::Folder(std::string path, std::optional<Names> listing)
    : path_(std::move(path)), listing_(std::move(listing)) {
  if (listing_) std::ranges::sort(*listing_);
}

bool Folder::has(const std::string& name) const {
  return listing_ ? std::ranges::binary_search(*listing_, name) : is_listed(path_ + name);
}

// A download cache's link may have lost its file, which is then fetched again.
bool Folder::awaits(const std::string& name) const {
  std::error_code ignored;
  return listing_ && has(name) && !fs::exists(path_ + name, ignored);
}

Names Folder::ending(std::string_view suffix) const {
  if (!listing_) return files_ending(path_, suffix);
  Names names;
  for (const std::string& name : *listing_) {
    if (is_visible(name, suffix) && name.find('/') == name.npos) names.push_back(name);
  }
  return names;
}

Names Folder::entries() const {
  if (!listing_) return files_ending(path_, "");
  std::set<std::string> names;
  for (const std::string& name : *listing_) names.insert(name.substr(0, name.find('/')));
  return {names.begin(), names.end()};
}

Names Folder::subfolders_with(std::string_view suffix) const {
  Names folders;
  if (!listing_) return folders;
  for (const std::string& name : *listing_) {
    const size_t slash = name.rfind('/');
    if (slash != name.npos && is_visible(name, suffix)) folders.push_back(name.substr(0, slash));
  }
  return folders;
}

void Folder::expect_fetched(const Names& names) const {
  Names awaited = names;
  std::erase_if(awaited, [&](const std::string& name) { return !awaits(name); });
  if (!awaited.empty()) throw MissingFiles(path_, awaited);
}

std::shared_ptr<const File> Folder::open(const std::string& name) const {
  expect_fetched({name});
  return open_part(path_ + name);
}

std::shared_ptr<const File> open_for_tensor(const std::string& folder, const std::string& name,
                                            const std::string& tensor) {
  std::error_code error;
  if (fs::status(folder + name, error).type() == fs::file_type::not_found) {
    throw MissingFiles(folder, {name}, tensor);
  }
  return open_part(folder + name);
}

}  // namespace engram
