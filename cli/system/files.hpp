// Reading the command's files.
#pragma once

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "formats/refuse.hpp"

namespace engram::cli {

struct CloseStream {
  void operator()(FILE* file) const { fclose(file); }
};
using Stream = std::unique_ptr<FILE, CloseStream>;

bool exists(const std::string& path);

/// A folder itself, or the one that holds a file. Ends with a slash.
std::string folder_of(const std::string& path);

/// Refuses a file by its first bytes, so that weights given by mistake are never read whole.
using CheckStart = void (*)(std::string_view start);

/// Also reads pipes. "-" is standard input. An error's message does not name the file.
std::string read_file(const std::string& path, CheckStart check_start);

/// read(), with `name` before the message of any error.
template <class Read>
auto read_named(std::string_view name, const Read& read) {
  try {
    return read();
  } catch (const std::runtime_error& error) {
    refuse("{}: {}", name, error.what());
  } catch (const std::bad_alloc&) {
    refuse("{}: this is too large for the memory", name);
  }
}

template <class Parse>
auto parse_file(const std::string& path, CheckStart check_start, const Parse& parse) {
  return read_named(path, [&] { return parse(read_file(path, check_start)); });
}

}  // namespace engram::cli
