// Which file a path means, whatever its spelling.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

namespace engram {

/// Equal for every path, hard link and descriptor of one file.
struct FileId {
  dev_t device;
  ino_t inode;

  bool operator==(const FileId&) const = default;
};

/// Behind any symbolic links. Absent if there is no such file.
std::optional<FileId> file_id(const std::string& path);
std::optional<FileId> file_id(int descriptor);

/// False if either is missing.
bool is_same_file(const std::string& first, const std::string& second);

/// Ends with a slash; "./" for a bare name.
std::string parent_of(const std::string& path);
std::string file_name_of(const std::string& path);

/// The name that a chain of symbolic links ends in, whether or not a file has it. The chain also
/// ends at a descriptor's entry in /proc.
std::string follow_links(std::string path);

/// The descriptor of this process that a path such as /dev/stdout or /dev/fd/3 stands for.
std::optional<int> descriptor_named(const std::string& path);

}  // namespace engram
