#include "base/paths.hpp"

#include <sys/stat.h>

#include <charconv>
#include <filesystem>

#include "base/error.hpp"

namespace engram {
namespace {

bool is_descriptor_entry(const std::string& path) {
  const std::string folder = parent_of(path);
  return is_same_file(folder, "/proc/self/fd") || is_same_file(folder, "/proc/thread-self/fd");
}

}  // namespace

std::optional<FileId> file_id(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return {};
  return FileId{status.st_dev, status.st_ino};
}

std::optional<FileId> file_id(int descriptor) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) return {};
  return FileId{status.st_dev, status.st_ino};
}

bool is_same_file(const std::string& first, const std::string& second) {
  const auto id = file_id(first);
  return id && id == file_id(second);
}

std::string parent_of(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "./" : path.substr(0, slash + 1);
}

std::string file_name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

std::string follow_links(std::string path) {
  constexpr int kMostLinks = 40;  // as many as the kernel follows
  for (int links = 0; !is_descriptor_entry(path); ++links) {
    std::error_code no_link;
    const std::string next = std::filesystem::read_symlink(path, no_link);
    if (no_link) break;
    if (links == kMostLinks) bad_value("{}: {}", path, system_message(ELOOP));
    path = next.starts_with('/') ? next : parent_of(path) + next;
  }
  return path;
}

std::optional<int> descriptor_named(const std::string& path) {
  const std::string end = follow_links(path);
  if (!is_descriptor_entry(end)) return {};
  const std::string name = file_name_of(end);
  int descriptor = 0;
  const auto [stop, error] = std::from_chars(name.data(), name.data() + name.size(), descriptor);
  if (error != std::errc{} || stop != name.data() + name.size()) return {};
  return descriptor;
}

}  // namespace engram
