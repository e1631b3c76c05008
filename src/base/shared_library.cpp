#include "base/shared_library.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "base/error.hpp"

namespace engram {
namespace {

/// In a wheel, this code lies in a file of site-packages/flash_engram.
std::filesystem::path site_packages() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&site_packages), &info);
  return std::filesystem::path(info.dli_fname != nullptr ? info.dli_fname : "").parent_path() /
         "..";
}

}  // namespace

SharedLibrary::SharedLibrary(const LibrarySearch& search, std::string problem, std::string advice)
    : problem_(std::move(problem)), advice_(std::move(advice)), handle_(open(search)) {}

void* SharedLibrary::open(const LibrarySearch& search) const {
  if (!search.chosen.empty()) return open_first({search.chosen});
  if (!search.loaded_symbol.empty() &&
      dlsym(RTLD_DEFAULT, search.loaded_symbol.c_str()) != nullptr) {
    return RTLD_DEFAULT;
  }
  for (const std::string& soname : search.loaded_sonames) {
    if (void* handle = dlopen(soname.c_str(), RTLD_NOW | RTLD_NOLOAD)) return handle;
  }
  std::vector<std::string> paths;
  paths.reserve(search.in_wheels.size() + search.paths.size());
  for (const std::string& file : search.in_wheels) paths.push_back(site_packages() / file);
  paths.insert(paths.end(), search.paths.begin(), search.paths.end());
  return open_first(paths);
}

/// RTLD_NOW, because a symbol that lazy binding misses ends the process.
void* SharedLibrary::open_first(const std::vector<std::string>& paths) const {
  std::string causes;  // of every place: the file may be there, and lack a library of its own
  for (const std::string& path : paths) {
    if (void* handle = dlopen(path.c_str(), RTLD_NOW)) return handle;
    causes += fmt::format("{}; ", dlerror());
  }
  fail(ENGRAM_ERROR_DEVICE, "{}: {}{}", problem_, causes, advice_);
}

void* SharedLibrary::symbol(const char* name) const {
  if (void* address = dlsym(handle_, name)) return address;
  fail(ENGRAM_ERROR_DEVICE, "{}: the library that was found has no {}; {}", problem_, name,
       advice_);
}

}  // namespace engram
