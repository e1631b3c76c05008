#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/file.hpp"

namespace engram {

using Names = std::vector<std::string>;

/// The refusal of a checkpoint that lacks files. To a download it says what to fetch next.
struct MissingFiles : Error {
  MissingFiles(const std::string& folder, Names missing, std::string wanted = "");

  Names names;         // relative to the folder
  std::string tensor;  // the one that was asked for; empty if the container could not be opened
};

/// The names in a checkpoint's folder: those on the disk or, during a download, those that the
/// whole folder has. So a download chooses a model's files by the very rules of a load.
class Folder {
 public:
  /// `path` is empty, or ends with a slash. `listing` includes the files of subfolders.
  explicit Folder(std::string path, std::optional<Names> listing = {});

  const std::string& path() const { return path_; }
  bool has(const std::string& name) const;

  /// Whether the listing has this file, and the disk does not yet.
  bool awaits(const std::string& name) const;

  /// As files_ending().
  Names ending(std::string_view suffix) const;

  /// The files and the folders directly in it.
  Names entries() const;

  /// Those of the listing in which a file's name ends so.
  Names subfolders_with(std::string_view suffix) const;

  /// Throws MissingFiles if any of these is awaited.
  void expect_fetched(const Names& names) const;

  /// As open_part(), after expect_fetched().
  std::shared_ptr<const File> open(const std::string& name) const;

 private:
  std::string path_;
  std::optional<Names> listing_;  // sorted
};

/// As open_part(), for a file that is opened only once one of its tensors is asked for. Throws
/// MissingFiles if it is not there.
std::shared_ptr<const File> open_for_tensor(const std::string& folder, const std::string& name,
                                            const std::string& tensor);

}  // namespace engram
