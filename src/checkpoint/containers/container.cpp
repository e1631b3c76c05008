#include "checkpoint/containers/container.hpp"

#include "base/error.hpp"
#include "checkpoint/limits.hpp"

namespace engram {

void Container::add(const std::string& name, SharedSource from) {
  if (std::ssize(entries_) >= limits::kTensors) {
    bad_checkpoint("{}: there are more tensors than the limit of {}", path, limits::kTensors);
  }
  const size_t before = entries_.size();
  entries_.emplace_hint(entries_.end(), name, std::move(from));  // JSON gives names in order
  if (entries_.size() == before) {
    bad_checkpoint(
        "{}: the tensor {:.200} is there twice; if these are several models, give the path "
        "of one",
        path, name);
  }
}

std::vector<std::string> Container::names(const std::string& prefix) const {
  std::vector<std::string> found;
  for (auto at = entries_.lower_bound(prefix);
       at != entries_.end() && at->first.starts_with(prefix); ++at) {
    found.push_back(at->first);
  }
  return found;
}

StoredTensor Container::get(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    bad_checkpoint("{}: the tensor {:.200} is missing{}", path, name, unread);
  }
  taken_.insert(name);
  return found->second->open(name);
}

StoredTensor Container::find_readable(const std::string& name) const {
  try {
    return find(name);
  } catch (const Error&) {
    return {};
  }
}

bool begins_with(const File& file, std::string_view text) {
  return file.size() >= std::ssize(text) && file.read_text(0, std::ssize(text)) == text;
}

std::shared_ptr<const File> open_part(const std::string& path) {
  std::shared_ptr<const File> file;
  try {
    file = std::make_shared<File>(path);
  } catch (const Error& error) {
    if (error.status() != ENGRAM_ERROR_NOT_FOUND) throw;
    bad_checkpoint("{}: this file of the checkpoint is missing", path);
  }
  if (file->size() == 0) bad_checkpoint("{}: the file is empty", path);
  if (begins_with(*file, "version https://git-lfs")) {
    bad_checkpoint("{}: this is a Git LFS pointer, not the file itself; run `git lfs pull`", path);
  }
  return file;
}

void expect_inside_folder(const std::string& name, const std::string& where) {
  if (name.empty() || name.front() == '/' || name.find('\0') != std::string::npos ||
      ('/' + name + '/').find("/../") != std::string::npos) {
    bad_checkpoint("{} names the file '{:.200}', which is outside the checkpoint's folder", where,
                   name.c_str());
  }
}

}  // namespace engram
