#include "backends/webgpu/library.hpp"

#include <dlfcn.h>

#include <cctype>
#include <cstdlib>

#include "backends/webgpu/webgpu.hpp"
#include "base/error.hpp"
#include "base/fork.hpp"

namespace engram::webgpu {
namespace {

/// webgpu.h changes its structs from one major release to the next.
constexpr uint32_t kMajorVersion = 29;
constexpr const char* kAdvice = "pip install \"flash-engram[webgpu]\" brings one that fits";
constexpr const char* kWheelName = "/libwgpu_native-release.so";

std::string& chosen_path() {
  static auto* const path = new std::string;
  return *path;
}

/// Where the wgpu wheel is if this library was installed as a wheel too.
std::string beside_this_package() {
  Dl_info info{};
  if (dladdr(reinterpret_cast<void*>(&beside_this_package), &info) == 0) return {};
  const std::string path = info.dli_fname;
  return path.substr(0, path.rfind('/')) + "/../wgpu/resources" + kWheelName;
}

void* open_named(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) {
    fail(ENGRAM_ERROR_DEVICE, "device: 'webgpu' is missing: {}; {}", dlerror(), kAdvice);
  }
  return library;
}

void* open_library() {
  if (const char* path = std::getenv("WGPU_LIB_PATH"); path != nullptr && *path != 0) {
    return open_named(path);
  }
  auto lock = brief_lock();
  const std::string chosen = chosen_path();
  lock.unlock();
  if (!chosen.empty()) return open_named(chosen);
  // A program that has wgpu-native already will pass objects that only that copy can use.
  if (dlsym(RTLD_DEFAULT, "wgpuGetVersion") != nullptr) return RTLD_DEFAULT;
  std::vector<std::string> paths = {beside_this_package()};
#ifdef ENGRAM_WGPU_DIR
  paths.push_back(std::string(ENGRAM_WGPU_DIR) + kWheelName);
#endif
  for (const std::string& path : paths) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW)) return library;
  }
  return open_named("libwgpu_native.so");
}

template <class Function>
Function find_function(void* library, const char* name) {
  void* function = dlsym(library, name);
  if (function == nullptr) {
    fail(ENGRAM_ERROR_DEVICE, "device: 'webgpu' is missing: this wgpu-native has no {}; {}", name,
         kAdvice);
  }
  return reinterpret_cast<Function>(function);
}

Library load_library() {
  void* handle = open_library();
  const uint32_t major = find_function<decltype(&wgpuGetVersion)>(handle, "wgpuGetVersion")() >> 24;
  if (major != kMajorVersion) {
    fail(ENGRAM_ERROR_DEVICE, "device: 'webgpu' needs wgpu-native {}, but found release {}; {}",
         kMajorVersion, major, kAdvice);
  }
  Library library;
#define ENGRAM_FIND(name) \
  library.name = find_function<decltype(library.name)>(handle, "wgpu" #name);
  ENGRAM_WGPU_FUNCTIONS(ENGRAM_FIND)
#undef ENGRAM_FIND
  return library;
}

}  // namespace

const Library& wgpu() {
  static const Library library = load_library();
  return library;
}

void set_library(const std::string& path) {
  const auto lock = brief_lock();
  chosen_path() = path;
}

std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  std::string text;
  for (const char c : std::string_view(view.data, strnlen(view.data, view.length))) {
    if (std::isspace(static_cast<unsigned char>(c)) == 0) {
      text += c;
    } else if (!text.ends_with(' ')) {
      text += ' ';
    }
  }
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

}  // namespace engram::webgpu
