#include "system/files.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "base/paths.hpp"

namespace engram::cli {

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

std::string folder_of(const std::string& path) {
  return std::filesystem::is_directory(path) ? path + '/' : parent_of(path);
}

std::string read_file(const std::string& path, CheckStart check_start) {
  const Stream file(path == "-" ? fdopen(dup(STDIN_FILENO), "rb") : fopen(path.c_str(), "rb"));
  struct stat status {};
  if (file == nullptr || fstat(fileno(file.get()), &status) != 0) refuse("{}", strerror(errno));
  std::string contents;
  std::array<char, 1 << 16> block{};
  // A file of one block goes straight to its parser, whose messages say more.
  while (const size_t got = fread(block.data(), 1, block.size(), file.get())) {
    if (contents.size() == block.size()) {
      check_start(contents);
      contents.reserve(status.st_size);
    }
    contents.append(block.data(), got);
  }
  if (ferror(file.get()) != 0) refuse("{}", strerror(errno));
  return contents;
}

}  // namespace engram::cli
