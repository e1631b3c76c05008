#include "system/output.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <deque>
#include <filesystem>

#include "base/output_file.hpp"
#include "system/files.hpp"
#include "system/interrupt.hpp"

namespace engram::cli {
namespace {

void expect(bool succeeded, const std::string& path) {
  if (!succeeded) refuse("{}: cannot be written: {}", path, strerror(errno));
}

}  // namespace

Output::Output(std::string path)
    : path_(std::move(path)), id_(file_id(path_)), descriptor_(descriptor_named(path_)) {
  std::error_code ignored;
  // Replacing the file that standard output goes to would lose what it has been given.
  if (!descriptor_ && is_standard_output()) descriptor_ = STDOUT_FILENO;
  if (descriptor_) {
    const int flags = fcntl(*descriptor_, F_GETFL);
    if (flags < 0 || (flags & O_ACCMODE) == O_RDONLY) refuse("{}: is not open for writing", path_);
    return;
  }
  expect(!id_ || access(path_.c_str(), W_OK) == 0, path_);
  if (std::filesystem::is_other(path_, ignored)) return;
  replaced_ = follow_links(path_);
  const OutputFile trial(replaced_, true);
}

bool Output::is_standard_output() const { return id_ && id_ == file_id(STDOUT_FILENO); }

bool Output::overwrites(const std::string& input) const {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path_, ignored) &&
         id_ == (input == "-" ? file_id(STDIN_FILENO) : file_id(input));
}

bool Output::collides_with(const Output& other) const {
  if (id_ || other.id_) return id_ == other.id_;
  return file_name_of(replaced_) == file_name_of(other.replaced_) &&
         is_same_file(parent_of(replaced_), parent_of(other.replaced_));
}

void Output::write_stream(const std::vector<std::string_view>& parts) const {
  const Stream file(descriptor_ ? fdopen(dup(*descriptor_), "wb") : fopen(path_.c_str(), "wb"));
  expect(file != nullptr, path_);
  for (const auto part : parts) {
    expect(fwrite(part.data(), 1, part.size(), file.get()) == part.size(), path_);
  }
  expect(fflush(file.get()) == 0, path_);
}

void Output::write_all(const std::vector<Contents>& all) {
  // A stream may block for ever, so it is written while a signal still ends the command.
  for (const auto& [output, parts] : all) {
    if (output.replaced_.empty()) output.write_stream(parts);
  }
  const Interruptible interruptible;
  std::deque<OutputFile> files;
  std::vector<OutputFile*> written;
  for (const auto& [output, parts] : all) {
    if (output.replaced_.empty()) continue;
    written.push_back(&files.emplace_back(output.replaced_, true));
    int64_t offset = 0;
    for (const auto part : parts) {
      files.back().write(offset, part.data(), std::ssize(part));
      offset += std::ssize(part);
    }
  }
  if (interrupted()) refuse("interrupted");
  OutputFile::commit_together(written);
}

}  // namespace engram::cli
