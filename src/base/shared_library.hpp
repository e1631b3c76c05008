// Another project's library, loaded at run time so that ours loads where that one is missing.
#pragma once

#include <string>
#include <vector>

namespace engram {

/// The places of a library, which are tried in this order.
struct LibrarySearch {
  /// The user's choice. If there is one, no other place is tried.
  std::string chosen = {};

  /// A copy that the process has loaded: by a symbol that the program sees, or by its soname.
  std::string loaded_symbol = {};
  std::vector<std::string> loaded_sonames = {};

  /// Files of other wheels, from the site-packages folder that holds this package.
  std::vector<std::string> in_wheels = {};

  /// As dlopen takes them: one without a slash is looked for on the loader's path.
  std::vector<std::string> paths = {};
};

/// It stays loaded until the process ends.
class SharedLibrary {
 public:
  /// Each failure is an ENGRAM_ERROR_DEVICE that reads "`problem`: the cause; `advice`".
  SharedLibrary(const LibrarySearch& search, std::string problem, std::string advice);

  template <class FunctionPointer>
  FunctionPointer function(const char* name) const {
    return reinterpret_cast<FunctionPointer>(symbol(name));
  }

 private:
  void* open(const LibrarySearch& search) const;
  void* open_first(const std::vector<std::string>& paths) const;
  void* symbol(const char* name) const;

  std::string problem_;
  std::string advice_;
  void* handle_;  // after what open() uses
};

}  // namespace engram
