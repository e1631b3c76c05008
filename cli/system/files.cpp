#include "system/files.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include "system/interrupt.hpp"

namespace engram::cli {
namespace {

namespace fs = std::filesystem;

struct Close {
  void operator()(FILE* file) const { fclose(file); }
};
using Stream = std::unique_ptr<FILE, Close>;

void expect(bool succeeded, const std::string& path) {
  if (!succeeded) refuse("{}: {}", path, strerror(errno));
}

/// A device or a pipe, which cannot be replaced by renaming.
bool is_stream(const std::string& path) {
  std::error_code ignored;
  return fs::is_other(path, ignored);
}

void write_parts(FILE* file, std::initializer_list<std::string_view> parts,
                 const std::string& path) {
  expect(file != nullptr, path);
  for (const auto part : parts) {
    expect(fwrite(part.data(), 1, part.size(), file) == part.size(), path);
  }
  expect(fflush(file) == 0, path);
}

}  // namespace

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

std::string folder_of(const std::string& path) {
  return fs::is_directory(path) ? fs::path(path) : (fs::current_path() / path).parent_path();
}

std::string real_path(const std::string& path) {
  return is_stream(path) ? path : fs::weakly_canonical(fs::absolute(path)).string();
}

std::string read_file(const std::string& path) {
  const Stream file(path == "-" ? fdopen(dup(STDIN_FILENO), "rb") : fopen(path.c_str(), "rb"));
  struct stat status {};
  expect(file != nullptr && fstat(fileno(file.get()), &status) == 0, path);
  std::string contents;
  contents.reserve(status.st_size);
  std::array<char, 1 << 16> block{};
  while (const size_t got = fread(block.data(), 1, block.size(), file.get())) {
    contents.append(block.data(), got);
  }
  expect(ferror(file.get()) == 0, path);
  return contents;
}

void expect_writable(const std::string& path) {
  if (is_stream(path)) return;
  if (fs::is_directory(path)) refuse("{}: this is a folder, but a file's name is needed", path);
  expect(!exists(path) || access(path.c_str(), W_OK) == 0, path);
  expect(access(fs::path(real_path(path)).parent_path().c_str(), W_OK) == 0, path);
}

void write_file(const std::string& path, std::initializer_list<std::string_view> parts) {
  if (is_stream(path)) {
    write_parts(Stream(fopen(path.c_str(), "wb")).get(), parts, path);
    return;
  }
  const Interruptible interruptible;
  const fs::path target = real_path(path);  // a link stays a link
  const fs::path partial = target.parent_path() / fmt::format(".engram-{}.partial", getpid());
  const Stream file(fopen(partial.c_str(), "wbx"));
  expect(file != nullptr, path);
  try {
    if (exists(path)) fs::permissions(partial, fs::status(target).permissions());
    write_parts(file.get(), parts, path);
    expect(fsync(fileno(file.get())) == 0, path);
    if (interrupted()) refuse("interrupted");
    expect(rename(partial.c_str(), target.c_str()) == 0, path);
  } catch (...) {
    unlink(partial.c_str());
    throw;
  }
}

TemporaryFolder::TemporaryFolder() : path_(fs::temp_directory_path() / "engram-XXXXXX") {
  expect(mkdtemp(path_.data()) != nullptr, path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace engram::cli
