#include "system/temporary_folder.hpp"

#include <cerrno>
#include <cstring>
#include <filesystem>

namespace engram::cli {

namespace fs = std::filesystem;

TemporaryFolder::TemporaryFolder() : path_(fs::temp_directory_path() / "engram-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) refuse("{}: {}", path_, strerror(errno));
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void TemporaryFolder::tie_files_to_process() {
  const std::vector<fs::path> files(fs::directory_iterator{path_}, fs::directory_iterator{});
  for (const fs::path& file : files) {
    FILE* const held = held_.emplace_back(fopen(file.c_str(), "rb")).get();
    if (held == nullptr) refuse("{}: {}", file.string(), strerror(errno));
    fs::remove(file);
    fs::create_symlink(fmt::format("/proc/self/fd/{}", fileno(held)), file);
  }
}

}  // namespace engram::cli
