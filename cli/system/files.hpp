#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include "formats/refuse.hpp"

namespace engram::cli {

bool exists(const std::string& path);

/// A folder itself, or the one that holds a file.
std::string folder_of(const std::string& path);

/// The file that write_file would replace, behind any links. A device or a pipe keeps its name.
std::string real_path(const std::string& path);

/// Also reads pipes. "-" is standard input.
std::string read_file(const std::string& path);

/// parse(contents), with `name` before the message of any error.
template <class Parse>
auto parse_named(std::string_view name, std::string&& contents, const Parse& parse) {
  try {
    return parse(std::move(contents));
  } catch (const std::runtime_error& error) {
    refuse("{}: {}", name, error.what());
  }
}

template <class Parse>
auto parse_file(const std::string& path, const Parse& parse) {
  return parse_named(path, read_file(path), parse);
}

/// Finds the usual reasons for write_file to fail, before any long work.
void expect_writable(const std::string& path);

/// The path holds either all of the parts or what it held before, whatever happens.
void write_file(const std::string& path, std::initializer_list<std::string_view> parts);

/// A new folder under TMPDIR, removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace engram::cli
